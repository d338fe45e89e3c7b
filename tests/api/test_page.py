"""The page in headless Chromium, over the real application."""

import os
import re
import shutil
import threading
from dataclasses import asdict, fields

import pytest
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount

from ktray.api.access import ApiKey
from ktray.api.models import ServedModel
from ktray.api.page import FILES
from ktray.chat.codec import load_codec
from ktray.errors import UnavailableError
from ktray.messages.generation import EngineStats, Health, Output
from ktray.messages.pages import CacheStats
from ktray.messages.rates import Rates
from ktray.models.model import Model
from ktray.planner.hardware import Gpu, Hardware
from ktray.planner.outline import outline
from ktray.planner.planner import make_plan
from ktray.settings import Settings
from tests.api.server import HANG, PATIENCE, ScriptedEngine, serve
from tests.chat.files import EOS, TEMPLATE, write_folder
from tests.support.sparse import write_sparse

GIB = 1 << 30
CONTEXT = 8192
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Draws after each piece, and returns the markup without the attributes that only style and label it.
RENDER = """async ([pieces, growing]) => {
    const { Markdown } = await import("./page/markdown.js");
    const root = document.createElement("div"), markdown = new Markdown(root);
    for (const piece of pieces) { markdown.add(piece); markdown.draw(true); }
    markdown.draw(growing);
    return root.innerHTML.replace(/ (title|target|rel|tabindex)="[^"]*"|<figcaption>.*?<.figcaption>/g, "");
}"""
TABLE = '<div class="table"><table><thead><tr>{}</tr></thead><tbody>{}</tbody></table></div>'
FINISHED = {
    "# One\n### Three\n#hash": "<h3>One</h3><h5>Three</h5><p>#hash</p>",
    "*a* __b__ ***c*** ~~d~~": "<p><em>a</em> <strong>b</strong> <strong><em>c</em></strong> <del>d</del></p>",
    "**a *b*** *c**d**e*": "<p><strong>a <em>b</em></strong> <em>c<strong>d</strong>e</em></p>",
    "snake_case_name 2*3*4 a * b \\*c\\* **open `tick": "<p>snake_case_name 2*3*4 a * b *c* **open `tick</p>",
    "`*a*` `` b`c ``": "<p><code>*a*</code> <code>b`c</code></p>",
    "````md\n```\n\t# a\n````\nb": "<figure><pre><code>```\n\t# a</code></pre></figure><p>b</p>",
    "3. a\n  - b\n    - c\n\n4. d\ne": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p><ul><li><p>c</p></li></ul></li></ul></li><li><p>d\ne</p></li></ol>'
    ),
    "- a\n  ```\n  b\n\n   c\n  ```": "<ul><li><p>a</p><figure><pre><code>b\n\n c</code></pre></figure></li></ul>",
    "> a\r\n> > b\r\n\r\n* * *": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><hr>",
    "x\n| a | b |\n|---|--:|\n| `c\\|d` | e | f |": "<p>x</p>"
    + TABLE.format(
        '<th>a</th><th class="right">b</th>', '<tr><td><code>c|d</code></td><td class="right">e | f</td></tr>'
    ),
    "| no | table |\nhere": "<p>| no | table |\nhere</p>",
    "[a *b*](https://x.test/c_(d)) [e]": '<p><a href="https://x.test/c_(d)">a <em>b</em></a> [e]</p>',
    "(http://x.test/a_b).": '<p>(<a href="http://x.test/a_b">http://x.test/a_b</a>).</p>',
    "[a](mailto:b@x.test) [c](/stats)": '<p><a href="mailto:b@x.test">a</a> c (/stats)</p>',
}
UNFINISHED = {
    "a **b *c": "<p>a <strong>b <em>c</em></strong></p>",
    "a **b*": "<p>a <strong>b</strong></p>",
    "a **": "<p>a </p>",
    "a `b": "<p>a <code>b</code></p>",
    "[a](https://x.te": "<p>a</p>",
    "```\na\n``": "<figure><pre><code>a</code></pre></figure>",
    "1. a\n\n2": '<ol start="1"><li><p>a</p></li></ol>',
    "| a | b |\n|--": TABLE.format("<th>a</th><th>b</th>", ""),
}


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        flags = QUIET + ["--no-sandbox"] * (os.geteuid() == 0)
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture(scope="module")
def codec(tmp_path_factory):
    return load_codec(write_folder(tmp_path_factory.mktemp("model"), chat_template=TEMPLATE + "{# <think></think> #}"))


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    model = Model(write_sparse(tmp_path_factory.mktemp("model"), "R1-UD-Q2_K_XL"))
    gpus = tuple(Gpu(f"GPU-{index}", "<b>Card</b>", 48 * GIB) for index in range(2))
    return make_plan(Settings(model="any"), model, Hardware((tuple(range(16)), tuple(range(16, 32))), 512 * GIB, gpus))


@pytest.fixture
def stats(plan):
    """What the engine reports; a test may change it."""
    idle = EngineStats(**{field.name: 0 for field in fields(EngineStats)} | {"cache": CacheStats()})
    pool = {"total_pages": 1000, "free_pages": 1000, "context_length": CONTEXT}
    return asdict(idle) | pool | {"rates": asdict(Rates()), "deployment": outline(plan)}


@pytest.fixture(scope="module")
def tab(browser):
    """Shared, since starting one takes longer than most tests."""
    return browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()


@pytest.fixture
def other_names():
    """Of further models."""
    return []


@pytest.fixture
def server(request, codec, stats, other_names):
    async def report():
        server.engine.check()
        stats["decode_tokens"] += 10**6 * stats["running"]
        return stats

    def under_a_prefix(app):
        return Starlette(routes=[Mount("/llm", app)])

    others = [ServedModel(ScriptedEngine(CONTEXT), codec, Settings(model="m", model_name=name)) for name in other_names]
    with serve(
        codec, key=getattr(request, "param", None), context=CONTEXT, wrap=under_a_prefix, others=others
    ) as server:
        server.engine.stats = report
        yield server


@pytest.fixture
def page(tab, server):
    """Every test also shows that the page stays under its route prefix and logs no error of its own."""
    home, urls, errors = f"{server.url}/llm/", [], []
    listeners = {
        "request": lambda request: urls.append(request.url),
        "pageerror": lambda error: errors.append(str(error)),
        "console": lambda message: errors.append(message.text),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1100, "height": 600})
    tab.goto(home)
    yield tab
    tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert [url for url in urls if not url.startswith(home)] == []
    assert [error for error in errors if not re.search("status of (400|401|503)", error)] == []


def piece(text):
    return Output(tuple(text.encode()))


END = Output((EOS,), "stop")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.get_by_role("article", name="Answer").last


def ask(page, text):
    answer = send(page, text)
    expect(answer).not_to_have_attribute("aria-busy", "true")
    return answer


def test_no_script_turns_text_into_markup():
    for file in FILES.values():
        assert not re.search("innerHTML|outerHTML|insertAdjacentHTML|document.write|DOMParser", file.read_text())


def test_markdown_is_the_same_however_it_arrives(page):
    for text, markup in FINISHED.items():
        assert page.evaluate(RENDER, [[text], False]) == markup
    whole = "\n\n".join(FINISHED)
    assert page.evaluate(RENDER, [[*whole], False]) == page.evaluate(RENDER, [[whole], False])


def test_unfinished_markdown_shows_no_marks(page):
    assert {text: page.evaluate(RENDER, [[text], True]) for text in UNFINISHED} == UNFINISHED


def test_repeated_marks_neither_hang_nor_overflow_the_stack(page):
    """At this length, quadratic work would take minutes."""
    script = """async (units) => {
        const { blocks } = await import("./page/markdown-blocks.js");
        const depth = (trees) => trees.reduce((most, tree) => Math.max(most, 1 + depth(tree.children ?? [])), 0);
        const texts = units.map((unit) => "a\\n" + unit.repeat(300000 / unit.length) + "!");
        texts.push(Array.from({ length: 800 }, (_, index) => "`".repeat(index)).join(" a "));
        texts.push(Array.from({ length: 800 }, (_, index) => "  ".repeat(index) + "- a").join("\\n"));
        return Math.max(...texts.map((text) => depth(blocks(text.split("\\n"), false).map(({ tree }) => tree))));
    }"""
    units = [
        ">",
        "- ",
        "> 1. ",
        "*a ",
        "a* ",
        "**a _b ",
        "[",
        "[a](",
        "[a](()",
        "![[]",
        "`",
        " ",
        "|",
        "\\",
        "http://.",
    ]
    assert page.evaluate(script, units) < 64


def test_a_chat_streams_remembers_and_starts_over(page, server):
    go_on = threading.Event()
    server.engine.script = [piece("Use **this"), go_on, piece("**:\n```sh\nls\n```"), Output((EOS,), "stop", 16)]
    page.get_by_label("Message").fill("one")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("two")
    page.keyboard.press("Enter")
    answer = page.get_by_role("article", name="Answer")
    expect(answer.locator("strong")).to_have_text("this")
    page.wait_for_timeout(100)  # a burst gets no speed
    go_on.set()
    figures = r"[\d.]+ tok/s\s*27 tokens\s*first after [\d.]+ s\s*16 of 25 prompt tokens cached"
    expect(answer.locator("footer")).to_have_text(re.compile(figures))
    button(page, "Copy the code").click()
    expect(button(page, "Copy the code")).to_have_attribute("data-state", "copied")
    assert page.evaluate("navigator.clipboard.readText()") == "ls"

    server.says("ok", reason="length")
    expect(ask(page, "more")).to_contain_text("cut off")
    assert server.prompt == "<s>[user]one\ntwo[assistant]Use **this**:\n```sh\nls\n```[user]more[assistant]"
    button(page, "New chat").click()
    ask(page, "anew")
    assert server.prompt == "<s>[user]anew[assistant]"


def test_only_settings_that_are_set_are_sent(page):
    def fields_sent():
        with page.expect_request("**/chat/completions") as request:
            ask(page, "hi")
        return request.value.post_data_json

    assert fields_sent().keys() == {"messages", "stream", "stream_options"}
    page.get_by_text("Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Reasoning effort").select_option("low")
    sent = fields_sent()
    assert (sent["temperature"], sent["reasoning_effort"]) == (0, "low")
    assert sent["messages"][0] == {"role": "system", "content": "Be brief."}


def test_hostile_output_stays_text(page, server):
    markup = "<script>alert(1)</script><img src=//x.test/a onerror=alert(1)><a href=//x.test>b</a>&lt;"
    links = "[c](javascript:alert(1)) [d](JaVaScRiPt:alert(1)) [e](data:text/html,f) ![g](https://x.test/h.png)"
    server.says(f"{markup}\n\n{links}\n```<img src=i>\n{markup}", size=50)
    text = ask(page, markup).locator(".text")
    expect(text.locator("p").first).to_have_text(markup)
    expect(page.get_by_role("article", name="You")).to_have_text(markup)
    assert page.locator("#log :is(script, img)").count() == 0
    assert page.locator("#log a").evaluate_all("links => links.map(({ href, rel }) => [href, rel])") == [
        ["https://x.test/h.png", "noopener noreferrer"]
    ]


def test_reasoning_is_folded(page, server):
    go_on = threading.Event()
    server.engine.script = [piece("<think>Let me *see*."), go_on, piece("</think>Four."), END]
    answer = send(page, "2 + 2")
    expect(answer.get_by_text("Thinking…")).to_be_visible()
    go_on.set()
    expect(answer.locator(".text")).to_have_text("Four.")
    expect(answer.locator("em")).to_be_hidden()
    answer.get_by_text("Reasoning").press("Enter")
    expect(answer.locator("em")).to_be_visible()


@pytest.mark.parametrize(("control", "history"), [("Stop", "[user]hi[assistant]So far"), ("New chat", "")])
def test_leaving_an_answer_frees_the_request(page, server, control, history):
    server.engine.script = [piece("So far"), HANG]
    expect(send(page, "hi")).to_contain_text("So far")
    button(page, control).click()
    assert server.engine.closed.wait(PATIENCE)
    expect(button(page, "Send")).to_be_visible()
    server.says("ok")
    ask(page, "next")
    assert server.prompt == f"<s>{history}[user]next[assistant]"


def test_errors_are_shown_and_lose_no_text(page, server):
    expect(ask(page, "raise").get_by_role("alert")).to_contain_text("roles must alternate")
    button(page, "Edit").click()
    expect(page.get_by_label("Message")).to_have_value("raise")

    server.engine.script = [piece("Half"), UnavailableError("<i>stage 1</i> died")]
    expect(ask(page, "first").get_by_role("alert")).to_contain_text("<i>stage 1</i> died")
    ask(page, "second")
    server.says("Whole")
    button(page, "Retry").click()
    expect(page.locator(".text")).to_have_text(["Half", "Whole"])
    assert server.prompt == "<s>[user]second[assistant]"


def test_scrolling_follows_only_at_the_bottom(page, server):
    gates = [threading.Event(), threading.Event()]
    lines = "line\n\n" * 40
    server.engine.script = [piece(f"{lines}A"), gates[0], piece(f"{lines}B"), gates[1], piece(f"{lines}C"), END]
    last, scroll = send(page, "hi").locator("p").last, page.get_by_role("region", name="Conversation")
    expect(last).to_have_text("A")
    expect(last).to_be_in_viewport()
    scroll.evaluate("element => element.scrollTo(0, 100)")
    gates[0].set()
    expect(last).to_have_text("B")
    assert scroll.evaluate("element => element.scrollTop") == 100
    scroll.evaluate("element => element.scrollTo(0, element.scrollHeight)")
    gates[1].set()
    expect(last).to_have_text("C")
    expect(last).to_be_in_viewport()


@pytest.mark.parametrize("server", [ApiKey.find("k", None)], indirect=True, ids=["key"])
def test_the_key_is_asked_for_and_kept_for_the_tab(page, server):
    expect(page.get_by_text("needs an API key")).to_be_visible()
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("refused that key")).to_be_visible()
    with page.expect_response("**/chat/completions"):
        answer = send(page, "hi")
    page.get_by_label("API key").fill("k")
    button(page, "Use key").click()
    expect(answer.locator(".text")).to_have_text("ok")

    page.reload()
    expect(page.locator("#state")).to_have_text("Live")
    assert page.evaluate("[Object.values(sessionStorage), localStorage.length, document.cookie]") == [["k"], 0, ""]


def test_the_picture_follows_the_deployment(page, server, stats):
    def card(name):
        return page.get_by_role("region", name=name, exact=True)

    expect(page.get_by_role("banner")).to_contain_text("tiny context of 8,192 tokens")
    expect(page.get_by_label("Model")).to_be_hidden()
    expect(card("Stages")).to_contain_text("planned")
    parts = stats["deployment"]
    assert len(parts["stages"]) == len(parts["shards"]) == 2
    stages = [re.compile(f"<b>Card</b> · layers {stage['layers']}.*Expert cache") for stage in parts["stages"]]
    expect(card("Stages").get_by_role("listitem")).to_have_text(stages)
    shards = [f"Experts{shard['experts'] / GIB:.0f} GiB" for shard in parts["shards"]]
    expect(card("Expert shards").get_by_role("listitem")).to_contain_text(shards)

    server.engine.script = [Output((EOS,), "stop", 10)]
    ask(page, "hi")
    stats |= {"running": 3, "waiting": 7, "free_pages": 900, "gpu_bytes": 90 * GIB}
    stats |= {"decode_experts_cached": 1, "decode_experts_read": 3, "cache": asdict(CacheStats(5, 10))}
    expect(card("Now")).to_contain_text(re.compile(r"Decode[1-9].*Running3.*Waiting7"))
    expect(card("Engine")).to_contain_text("1,600 of 16,000 tokens")
    expect(card("Memory")).to_contain_text("GPU memory held90.0 GiBExpert-cache hits in decode25%")
    expect(card("Prefix cache")).to_contain_text(re.compile("found50%In the KV pool80 of .*In RAM160 of"))

    server.engine.failure = UnavailableError("the engine is loading the model")
    expect(page.get_by_role("complementary").get_by_role("alert")).to_contain_text("the engine is loading the model")
    server.engine.failure = None
    expect(page.locator("#state")).to_have_text("Live")


@pytest.mark.parametrize("other_names", [["<b>big</b> & co"]])
def test_the_picker_chooses_the_model_of_the_chat_and_the_picture(page, server, stats, other_names):
    async def report():
        return stats | {"replicas": 3, "restarts": 2}

    picker, side, other = page.get_by_label("Model"), page.get_by_role("complementary"), server.engines[1]
    expect(picker.get_by_role("option")).to_have_text(["org/tiny", *other_names])
    expect(side).to_contain_text("Stages")
    other.stats, other.state = report, Health("loading", 0, "waiting for a <i>GPU</i>", {"stage 0": 0.25})
    picker.select_option(other_names[0])
    expect(side).to_contain_text(re.compile("Loading.*waiting for a <i>GPU</i>stage 025%", re.DOTALL))
    expect(side).not_to_contain_text("Stages")

    stats["deployment"]["stages"][1]["node"], stats["deployment"]["shards"][0]["node"] = "gpu-2", "ram-1"
    other.state = None
    expect(side).to_contain_text(re.compile("one is shown3.*Restarts2.*Stage 1on gpu-2.*Shard 0on ram-1"))
    expect(side).not_to_contain_text("Progress")
    ask(page, "hi")
    assert [len(engine.requests) for engine in server.engines] == [0, 1]


def test_a_hidden_tab_does_not_poll(page):
    script = """async () => {
        const hide = (hidden) => {
            Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
            document.dispatchEvent(new Event("visibilitychange"));
        };
        const real = fetch;
        let calls = 0;
        window.fetch = (...given) => (calls++, real(...given));
        hide(true);
        await new Promise((resolve) => setTimeout(resolve, 1700));
        const whileHidden = calls;
        hide(false);
        while (calls === whileHidden) await new Promise((resolve) => setTimeout(resolve, 10));
        return whileHidden;
    }"""
    expect(page.locator("#state")).to_have_text("Live")
    assert page.evaluate(script) == 0


def test_a_phone_shows_one_view_at_a_time_and_never_scrolls_sideways(page, server):
    page.set_viewport_size({"width": 360, "height": 640})
    server.says(f"{'w' * 200}\n```\n{'w' * 200}\n```\n| a | {'w' * 200} |\n|-|-|", size=500)
    ask(page, "w" * 200)
    fits = "all => all.every((element) => element.scrollWidth <= element.clientWidth)"
    assert page.locator("html, #scroll").evaluate_all(fits)
    button(page, "Deployment").click()
    expect(page.get_by_role("region", name="Stages")).to_be_visible()
    expect(page.get_by_label("Message")).to_be_hidden()
    assert page.locator("html, aside").evaluate_all(fits)
