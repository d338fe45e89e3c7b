import { startChat } from "./chat.js";
import { byId } from "./dom.js";
import { monitor } from "./monitor.js";

// A narrow screen shows the chat or the deployment, not both.
const toggle = byId("show-deployment");

function showDeployment(shown) {
  toggle.setAttribute("aria-pressed", document.body.classList.toggle("watching", shown));
}

toggle.addEventListener("click", () => showDeployment());
byId("new-chat").addEventListener("click", () => showDeployment(false));

startChat();
monitor();
