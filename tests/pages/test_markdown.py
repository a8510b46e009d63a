"""Replies as Markdown, in which nothing runs and nothing loads."""

import re

import pytest

from tests.pages.conftest import expect
from tests.pages.steps import HOSTILE, clipboard, fill, press, say, saying, visit, written
from tests.serving import serve

pytestmark = pytest.mark.slow
CODE = 'print("مرحبا بك")'
FORMATTED = f"""# Tea

3. **green**
4. `red`

| a | b |
|--:|---|
| 1 | 2 |

```python
{CODE}
# مرحبا بك يا صديقي
```"""


def test_a_reply_is_markdown_until_its_tokens_are_asked_for(page, actor):
    actor.will_say(FORMATTED)
    visit(page, actor.client)
    fill(page, max_new_tokens=400)
    say(page, "code, please")
    text = written(page)
    expect(text.get_by_role("heading")).to_have_text("Tea")
    expect(text.locator("ol[start='3'] strong")).to_have_text("green")
    expect(text.locator("td")).to_have_text(["1", "2"])
    expect(text.locator("pre")).to_contain_text(CODE)
    expect(text.locator("pre code")).to_have_css("direction", "ltr")
    expect(text.locator("pre code")).to_have_css("font-family", re.compile("monospace"))
    press(page, "Copy")
    expect(page.get_by_role("status")).to_have_text("Copied.")
    assert clipboard(page).strip() == FORMATTED

    fill(page, display="latency")
    lines = text.locator("> div")
    assert "\n".join(lines.all_text_contents()).strip() == FORMATTED
    expect(text.locator("span").first).to_have_attribute("title", re.compile(r"ms, .* likely"))
    for line in lines.all()[-3:-1]:
        expect(line).to_have_css("direction", "ltr")
        expect(line).to_have_css("font-family", re.compile("monospace"))


def test_a_reply_runs_nothing_and_loads_nothing(page, actor):
    bait = f"{actor.client.url}/bait"
    html = [
        HOSTILE,
        "<link rel=stylesheet href=/bait><style>@import '/bait';</style>",
        "<iframe src=/bait></iframe><svg onload=alert(1)><image href=/bait /></svg>",
        '<button data-action="newChat" name="key">press</button>',
        'text <code><img/src="/bait" <b data-action=newChat>',
    ]
    links = [
        f"![chart]({bait})",
        "[run](javascript:alert(1)) [data](data:text/html,a) [near](/memories)",
        f"[far]({bait}?far)",
    ]
    actor.will_say("\n\n".join(html + links))
    visit(page, actor.client)
    fill(page, max_new_tokens=2000)
    seen = []
    page.on("request", lambda request: "bait" in request.url and seen.append(request.url))
    page.on("console", lambda message: seen.append(message.text))  # where the policy would object
    say(page, "tea")
    text = written(page)
    expect(text.locator("p")).to_have_text([*html, "[picture: chart]", "run data near", "far"])
    expect(text.locator(":not(p, a), [data-action]")).to_have_count(0)
    found = text.locator("a").evaluate_all("links => links.map(x => [x.href, x.rel])")
    assert found == [[bait, "noopener noreferrer"], [f"{bait}?far", "noopener noreferrer"]]
    assert seen == []


def test_the_page_itself_may_load_no_picture(page, small):
    visit(page, small)
    refused = page.evaluate("""() => new Promise(resolve => {
        addEventListener("securitypolicyviolation", event => resolve(event.effectiveDirective));
        const onload = () => resolve("loaded");
        Object.assign(new Image(), {onload, src: "docs/favicon-32x32.png"});
    })""")
    assert refused == "img-src"


def test_each_line_runs_its_own_way(page, checkpoint):
    text = "Python هي لغة برمجة، وهذا مثال:\ndef f(xs):"
    with serve(checkpoint("mistral"), generation_defaults=saying(text, "[ab]")) as client:
        visit(page, client)
        fill(page, decoding="beams", num_beams=2)
        say(page, text)
        for block in (".user .text", ".assistant > .text", ".beams li:first-child .text"):
            lines = page.locator(f"{block} :is(div, .line)")
            assert "\n".join(lines.all_text_contents()).startswith(text)
            directions = [x.evaluate("x => getComputedStyle(x).direction") for x in lines.all()]
            assert directions == ["rtl", "ltr"]
