"""The chat page, in a headless Chromium, and who may call from a page."""

import base64
import json
import re
import shutil

import httpx
import pytest
import scripted
import servers
import tiny_towers
from playwright.sync_api import expect, sync_playwright

import ktiree

CHAT = "/v1/chat/completions"
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
CODE = 'if a < b:\n\n    print("<b>**é**</b>")'
ANSWER = f"## Plan\nUse **`f`** {MARKUP}\n\n```python\n{CODE}\n```\nDone."

# Stands in for the server's stream, so that a test decides what arrives and when.
FED_STREAM = """() => {
  window.fetch = async (url, { signal }) => new Response(new ReadableStream({ start(stream) {
    window.feed = (text) => stream.enqueue(new TextEncoder().encode(text));
    window.hangUp = () => stream.close();
    signal.onabort = () => stream.error(signal.reason);
  } }));
}"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("the chat page's tests need Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """A tab of a phone's width. A script's error or a breach of the content security policy fails the test."""
    size = {"width": 375, "height": 667}
    with browser.new_context(viewport=size, permissions=["clipboard-read", "clipboard-write"]) as context:
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: "Security Policy" in message.text and problems.append(message.text))
        yield page
        assert not problems


def visit(page, url):
    page.goto(url)
    expect(page).to_have_title("tiny")


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def button(page, name):
    return page.get_by_role("button", name=name)


def sent_messages(page, text):
    with page.expect_request(f"**{CHAT}") as request:
        say(page, text)
    expect(button(page, "Send")).to_be_visible()
    return request.value.post_data_json["messages"]


def feed(page, chunk):
    page.evaluate("text => feed(text)", f"data: {json.dumps(chunk)}\n\n")


def delta(**parts):
    return {"choices": [{"delta": parts}]}


def test_a_conversation(page, model, url, monkeypatch):
    scripted.script(monkeypatch, model, f"{MARKUP}</think>{ANSWER}")
    template_args = {"chat_template_kwargs": {"enable_thinking": True}}
    page.route(f"**{CHAT}", lambda route: route.continue_(post_data=route.request.post_data_json | template_args))
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    visit(page, url)
    for key in ("Enter", "a", "Shift+Enter", "b", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".answer > *")).to_have_text(["Plan", f"Use f {MARKUP}", re.compile("^\\s*python"), "Done."])
    expect(page.locator(".status")).to_contain_text("tokens/s")
    expect(button(page, "Send")).to_be_visible()

    expect(page.locator(".reasoning")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    assert page.locator(".reasoning").inner_text() == MARKUP
    assert page.locator("#log :is(img, script, b)").count() == 0
    assert page.evaluate("scroller.scrollWidth <= innerWidth")

    button(page, "Copy code").click()
    expect(button(page, "Copy code")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == CODE

    scripted.script(monkeypatch, model, "</think>Yes.")
    assert sent_messages(page, "Sure?") == [
        {"role": "user", "content": "a\nb"},
        {"role": "assistant", "content": ANSWER, "reasoning_content": MARKUP},
        {"role": "user", "content": "Sure?"},
    ]
    button(page, "New chat").click()
    assert sent_messages(page, MARKUP) == [{"role": "user", "content": MARKUP}]
    expect(page.locator(".question")).to_have_text([MARKUP])
    assert all(each.startswith(url) for each in requested)


def test_a_key_and_a_refusal(page, model, monkeypatch):
    scripted.script(monkeypatch, model, "Hello.")
    with servers.in_thread(model, api_keys=["sésame"]) as url:
        page.goto(url)
        for complaint, key in (("needs an API key", "other"), ("missing or wrong", "sésame")):
            expect(page.get_by_role("alert")).to_contain_text(complaint)
            expect(page.get_by_label("API key")).to_be_focused()
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        expect(page.get_by_label("API key")).to_be_hidden()

        visit(page, url)
        say(page, too_long := "word " * 2000)
        expect(page.get_by_role("alert")).to_contain_text("prompt is too long")
        expect(page.get_by_label("Message")).to_have_value(too_long)
        assert sent_messages(page, "Hi") == [{"role": "user", "content": "Hi"}]
        expect(page.locator("article")).to_contain_text(["Hi", "Hello."])
        expect(page.get_by_role("alert")).to_be_hidden()


def test_scrolling_and_stopping(page, url):
    def distance_from_end_after(word):
        feed(page, delta(content="line\n" * 50 + word))
        expect(page.locator(".answer")).to_contain_text(word)
        return page.evaluate("scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight")

    visit(page, url)
    page.evaluate(FED_STREAM)
    say(page, "Count")
    feed(page, delta())
    expect(page.locator(".status")).to_have_text("Reading the prompt…")
    button(page, "Stop").click()
    expect(page.get_by_label("Message")).to_have_value("Count")

    button(page, "Send").click()
    assert distance_from_end_after("one") <= 1
    page.evaluate("scroller.scrollTop = 0")
    assert distance_from_end_after("two") > 1000
    page.evaluate("scroller.scrollTop = scroller.scrollHeight")
    assert distance_from_end_after("three") <= 1
    button(page, "Stop").click()
    expect(page.locator(".status")).to_have_text(re.compile(r"Stopped · about [\d.]+ tokens/s"))

    say(page, "Again")
    button(page, "New chat").click()
    expect(page.locator("article")).to_have_count(0)
    expect(page.get_by_label("Message")).to_be_empty()


def test_how_streams_end(page, url):
    visit(page, url)
    page.evaluate(FED_STREAM)
    say(page, "Hi")
    feed(page, delta(content="````\n```\nunclosed"))
    timings = {"prompt_n": 12, "prompt_per_second": 240.2, "cache_n": 1024, "predicted_n": 9}
    feed(page, {"choices": [], "timings": timings | {"predicted_per_second": 31.26}})
    page.evaluate(r"feed(': comment\n\ndata: [DO'); feed('NE]\n\n')")
    speed = "Reply: 9 tokens at 31.3 tokens/s · Prompt: 12 tokens at 240 tokens/s, 1,024 more cached"
    expect(page.locator(".status")).to_have_text(speed)
    assert page.locator("pre").text_content() == "```\nunclosed"

    say(page, "More")
    feed(page, delta(content="Half"))
    feed(page, {"error": {"message": "the cache is full"}})
    expect(page.get_by_role("alert")).to_have_text("the cache is full")
    expect(page.locator("article").last).to_contain_text(re.compile(r"Half\s+Interrupted"))

    say(page, "Again")
    page.evaluate("hangUp()")
    expect(page.get_by_role("alert")).to_contain_text("connection to the server was lost")
    expect(page.get_by_label("Message")).to_have_value("Again")


def test_under_a_path_of_a_proxy(page, model, url, monkeypatch):
    def proxy(route):
        if route.request.url.startswith(f"{url}/llm/"):
            route.continue_(url=route.request.url.replace("/llm/", "/"))
        else:
            route.abort()

    scripted.script(monkeypatch, model, "Hello.")
    page.route("**/*", proxy)
    visit(page, f"{url}/llm/")
    say(page, "Hi")
    expect(page.locator(".answer")).to_have_text("Hello.")


def test_only_the_page_is_public(model):
    with servers.in_thread(model, api_keys=["key"]) as url:
        assert "default-src 'none'" in httpx.get(url).headers["content-security-policy"]
        assert [httpx.get(f"{url}/static/{name}").status_code for name in ("chat.js", "other.js")] == [200, 401]
        assert httpx.post(url + CHAT, headers={"origin": url}).status_code == 401
        assert httpx.get(url, headers={"host": "other.example"}).status_code == 403


@pytest.mark.parametrize(
    ("access", "host", "origin", "site", "status"),
    [
        ({}, "localhost:8000", "http://localhost:8000", None, 200),
        ({}, "localhost:8000", "http://localhost:3000", None, 403),
        ({}, "localhost", "https://localhost", "cross-site", 403),
        ({"hosts": ["*"]}, "192.0.2.1:8000", "http://192.0.2.1:8000", None, 200),
        ({"hosts": ["*"]}, "192.0.2.1:8000", "http://192.0.2.2:8000", None, 403),
        # DNS rebinding, on a server that answers under any name.
        ({"hosts": ["*"]}, "box.example", "http://box.example", None, 403),
        ({"hosts": ["*"]}, "box.example", "https://box.example", "same-origin", 403),
        ({"hosts": ["*"], "api_keys": ["key"]}, "box.example", "http://box.example", None, 200),
        ({"hosts": ["*"], "api_keys": ["key"]}, "box.example", "http://other.example", None, 403),
        ({"hosts": ["box.example"]}, "box.example", "http://box.example", None, 200),
        # A proxy that rewrites `Host`.
        ({"hosts": ["box.example"]}, "127.0.0.1:8000", "https://box.example", "same-origin", 200),
        ({}, "127.0.0.1:8000", "https://box.example", "same-origin", 403),
    ],
)
def test_which_origins_are_the_servers_own(model, access, host, origin, site, status):
    headers = {"host": host, "origin": origin, "x-api-key": "key"} | ({"sec-fetch-site": site} if site else {})
    with servers.in_thread(model, **access) as url:
        assert httpx.post(f"{url}/tokenize", json={"prompt": "a"}, headers=headers).status_code == status


def test_attached_images(page, url, tmp_path):
    visit(page, url)
    expect(button(page, "Attach an image")).to_be_hidden()
    files = [tiny_towers.file_of(each) for each in tiny_towers.PICTURES]
    model = ktiree.load(tiny_towers.save(tiny_towers.TOWERS["mistral3"], tmp_path))
    with servers.in_thread(model, defaults={"max_tokens": 3}) as url:
        visit(page, url)
        with page.expect_file_chooser() as chooser:
            button(page, "Attach an image").click()
        chooser.value.set_files([{"name": "a.png", "mimeType": "image/png", "buffer": each} for each in files])
        expect(page.locator("#attachments img")).to_have_count(2)
        page.get_by_title("Remove this image").first.click()
        (message,) = sent_messages(page, "Why?")
        inline = f"data:image/png;base64,{base64.b64encode(files[1]).decode()}"
        assert message["content"] == [
            {"type": "image_url", "image_url": {"url": inline}},
            {"type": "text", "text": "Why?"},
        ]
        expect(page.locator(".status")).to_contain_text("tokens")
        assert page.locator(".question img").evaluate("image => image.naturalWidth") == 30
