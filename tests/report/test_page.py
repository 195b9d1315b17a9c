"""A report made from hostile text, in a real browser."""

import shutil

import pytest

import macft
from tests.support import samples

HOSTILE = [
    "<script>document.title='run'</script>",
    "<img src=http://127.0.0.1:9/x onerror=\"document.title='run'\">",
    "</pre></td></table><svg onload=alert(1)>{{ 7 * 7 }}$\\frac$",
]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("Chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.mark.slow_except("chat")
@pytest.mark.parametrize(
    ("rows", "sections"),
    [
        (
            [{"text": f"{HOSTILE[i % 3]} {i}", "label": HOSTILE[i // 3 % 3]} for i in range(45)],
            [
                "Training",
                "Accuracy against coverage",
                "Most confused labels",
                "Confusion matrix",
                "Per label",
                "Worst mistakes",
            ],
        ),
        (
            [{"prompt": f"{i} {' '.join(HOSTILE)}", "completion": HOSTILE[0]} for i in range(20)],
            ["Answers before and after", "A general answer before and after", "Training"],
        ),
    ],
    ids=["classifier", "chat"],
)
def test_charts_are_drawn_and_users_text_stays_text(rows, sections, browser, train, tmp_path):
    data = samples.write_rows(tmp_path / "<i onclick=x>.jsonl", rows)
    report = train(data__train=data, output=tmp_path / "<b>run", report=True) / "report.html"
    # The page's own content policy is set aside, so that it cannot hide a fault in the escaping.
    page = browser.new_page(bypass_csp=True)
    events = []
    page.on("request", lambda request: events.append(request.url))
    page.on("dialog", lambda dialog: events.append(dialog.message))
    page.goto(report.as_uri(), wait_until="networkidle")

    assert len(events) == 1
    assert events[0].startswith("file:")
    assert page.title() == "<b>run · macft"
    assert page.locator("script, img, b, i, [onload]").count() == 0
    assert page.locator("h2").all_inner_texts() == ["Did it help?", *sections, "Recipe"]
    assert page.locator("h1 + h2").inner_text() == "Did it help?"
    assert all(text in page.inner_text("body") for text in HOSTILE)
    captions = set(page.locator("figcaption").all_inner_texts())
    assert {"Loss", "Learning rate", "Tokens per second", "Memory (GiB)"} <= captions
    for chart in page.locator("figure svg").all():
        widths = chart.locator("path[style*='#2563eb']").evaluate_all(
            "paths => paths.map(p => p.getBoundingClientRect().width)"
        )
        assert max(widths) > 150


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failing", "error", "has_page"),
    [
        ("training_charts", ValueError("no font"), False),
        ("_model_output_sections", macft.MacftError("Out of memory."), True),
    ],
)
def test_a_failure_in_the_report_never_costs_the_run(failing, error, has_page, train, monkeypatch, capsys):
    def fail(*_):
        raise error

    monkeypatch.setattr(f"macft.report.page.{failing}", fail)
    run = train(report=True)
    assert str(error) in capsys.readouterr().err
    assert (run / "report.html").is_file() == has_page
    assert train(output=run)
    assert "already finished" in capsys.readouterr().err
