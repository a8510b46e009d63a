"""The pages can be found and read, at any width and in either colour scheme."""

import pytest

from tests.pages.conftest import expect
from tests.pages.steps import PHONE, error_beside, fill, press, reply, say, saying, unlock
from tests.serving import serve

pytestmark = pytest.mark.slow
# The lowest WCAG contrast among the visible texts and placeholders, and the element that has it.
FAINTEST = r"""() => {
    const numbers = colour => colour.match(/[\d.]+/g).map(Number);
    const linear = value => (value <= 10 ? value / 3295 : (value / 269 + 0.0521) ** 2.4);
    const light = ([r, g, b]) => .05 + .2126 * linear(r) + .7152 * linear(g) + .0722 * linear(b);
    const found = [];
    for (const each of document.querySelectorAll("body :not(:disabled, option)")) {
        const hasText = [...each.childNodes].some(node => node.data?.trim());
        if (!each.checkVisibility() || !(hasText || each.placeholder)) continue;
        let behind, opacity = 1;
        for (let outer = each; outer; outer = outer.parentElement) {
            const style = getComputedStyle(outer), colour = numbers(style.backgroundColor);
            opacity *= style.opacity;
            if (colour.length == 3) behind ??= colour;
        }
        const ink = numbers(getComputedStyle(each, hasText ? null : "::placeholder").color);
        const seen = behind.map((value, place) => value + (ink[place] - value) * opacity);
        const ratio = light(seen) / light(behind);
        found.push([Math.max(ratio, 1 / ratio), each.outerHTML]);
    }
    return found.sort(([one], [other]) => one - other)[0];
}"""


def test_every_view_is_readable_and_fits_a_phone(page, remembering):
    page.set_viewport_size(PHONE)
    unlock(page, remembering)
    fill(page, decoding="sampling")
    say(page, "My locker code is 4821. Please forget my locker code.")
    for view in ("Chat", "Plain prompt", "Document", "Memory"):
        press(page, view)
        expect(page.locator("#episodes li")).to_have_count(2 * (view == "Memory"))
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], view
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            contrast, element = page.evaluate(FAINTEST)
            assert contrast >= 4.5, (view, scheme, element)


@pytest.mark.parametrize(("path", "sign"), [("docs", ".opblock"), ("playground", "#send")])
def test_a_slash_after_the_address_leads_to_the_page(page, small, path, sign):
    page.goto(f"{small.url}/{path}/")
    expect(page.locator(sign).first).to_be_visible()
    assert page.url == f"{small.url}/{path}"


def test_on_a_phone_replies_and_errors_stay_in_view(page, checkpoint):
    page.set_viewport_size(PHONE)
    with serve(
        checkpoint("mistral"), api_key="k", generation_defaults=saying("tea\n" * 40)
    ) as client:
        page.goto(f"{client.url}/playground")
        page.get_by_label("API key").fill("“k”")
        expect(error_beside(page, "key")).to_contain_text("curly quotes")
        fill(page, key="k")
        say(page, "tea")
        expect(reply(page).locator("p.faint")).to_be_in_viewport()
        fill(page, decoding="sampling", top_p=7, message="more")
        press(page, "Send")
        expect(error_beside(page, "top_p")).to_be_in_viewport()
        expect(page.locator("[name=message]")).to_have_value("more")
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
