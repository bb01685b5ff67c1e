"""Draws the manual's pictures: `python -m scripts.docs.pictures`.

The report's are screenshots from the A/B tutorial, so they need Chromium and the real logs.
"""

import shutil
import tempfile
from contextlib import chdir
from io import BytesIO
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from tests.conftest import DATA, ROOT
from tests.docs.pages import follow

IMAGES = ROOT / "docs" / "images"
BLUE, GREEN, GREY, INK = "#dbe9f9", "#d5efdd", "#eef0f2", "#1d2433"


def text(x, y, words, style='text-anchor="middle"'):
    return f'<text x="{x}" y="{y}" {style}>{words}</text>'


def rectangle(x, y, width, height, colour):
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" rx="6" fill="{colour}"/>'


def box(x, y, title, note, colour):
    return [
        rectangle(x, y, 200, 64, colour),
        text(x + 100, y + 27, title, 'text-anchor="middle" font-weight="bold"'),
        text(x + 100, y + 48, note, 'text-anchor="middle" font-size="13"'),
    ]


def arrow(route):
    return (
        f'<path d="{route}" fill="none" stroke="{INK}" stroke-width="1.5" marker-end="url(#tip)"/>'
    )


def save_drawing(name, width, height, shapes):
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="14" fill="{INK}">',
        '<marker id="tip" markerWidth="7" markerHeight="7" refX="7" refY="3.5" orient="auto">'
        '<path d="M0 0L7 3.5L0 7z"/></marker>',
        rectangle(0, 0, width, height, "white"),
        *shapes,
        "</svg>\n",
    ]
    (IMAGES / name).write_text("\n".join(lines), encoding="utf-8")


def nightly_loop():
    shapes = [
        text(380, 24, "Each night: backtrail run"),
        *box(20, 38, "1. Judge", "yesterday's policy on new rows", BLUE),
        *box(280, 38, "2. Train", "a new policy on recent days", BLUE),
        *box(540, 38, "3. Promote", "only if the gain is proven", BLUE),
        *box(540, 160, "Live policy", "monitored, and can be undone", GREEN),
        *box(280, 160, "Decide", "with serve or act", GREY),
        *box(20, 160, "Log", "action, propensity and reward", GREY),
        text(380, 248, "All day"),
        *map(arrow, ["M220 70h58", "M480 70h58", "M640 102v56"]),
        *map(arrow, ["M540 192h-58", "M280 192h-58", "M120 160v-56"]),
    ]
    save_drawing("nightly.svg", 760, 264, shapes)


def stages():
    shapes = [text(390, 24, "The users, in fifths")]
    for learned in range(1, 6):
        y, name = 40 * learned - 4, f"Stage {learned}" if learned < 5 else "Saved policy"
        shapes.append(text(16, y + 21, name, 'font-weight="bold"'))
        for fifth in range(5):
            colour = BLUE if fifth < learned else GREEN if fifth == learned else GREY
            shapes.append(rectangle(140 + 100 * fifth, y, 96, 32, colour))
            if colour != GREY:
                shapes.append(
                    text(188 + 100 * fifth, y + 21, "train" if colour == BLUE else "judge")
                )
    save_drawing("stages.svg", 656, 244, shapes)


def save_screenshot(name, png):
    Image.open(BytesIO(png)).convert("RGB").quantize(64).save(IMAGES / name, optimize=True)


def report():
    with tempfile.TemporaryDirectory() as folder, chdir(folder), sync_playwright() as driver:
        shutil.copy(DATA / "trials" / "hillstrom.csv.gz", folder)
        follow(ROOT / "docs" / "tutorials" / "ab-test.md")
        offline = ["--disable-background-networking", "--disable-component-update"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        page = browser.new_page(viewport={"width": 980, "height": 900})
        page.goto(Path("report.html").resolve().as_uri())
        rules = page.locator("table.rules").bounding_box()
        top = {"x": 0, "y": 0, "width": 980, "height": rules["y"] + rules["height"] + 12}
        save_screenshot("report.png", page.screenshot(clip=top, full_page=True))
        save_screenshot("budget.png", page.locator("#budget").screenshot())


if __name__ == "__main__":
    nightly_loop()
    stages()
    report()
