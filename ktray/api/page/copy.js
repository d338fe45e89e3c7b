// The copy buttons of code blocks.

export async function copyCode({ target }) {
  const button = target.closest("button.copy");
  if (!button) return;
  const code = button.closest("figure").querySelector("code");
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.dataset.state = "copied";
  } catch {
    // A page that comes over plain HTTP from another machine has no clipboard object.
    getSelection().selectAllChildren(code);
    button.dataset.state = document.execCommand("copy") ? "copied" : "selected";
  }
  setTimeout(() => delete button.dataset.state, 2000);
}
