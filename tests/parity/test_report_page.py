"""A report's page, in a real browser."""

import math

import pytest
from browser import chromium

import parigrad as pg
from parigrad.parity.findings import Fault, KernelCheck
from parigrad.parity.report import Report

MARKUP = "<img src=x onerror=alert(1)>\"'&amp;{0}"
LINE = "y = f(x)  # </pre></title></svg><script>document.title = 'ran'</script>"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture
def show(browser, tmp_path):
    """Afterwards, the page must have asked for nothing but itself, and have caused no complaint."""
    path = tmp_path / "report.html"

    def open_page(report):
        report.write_html(path)
        browser.open(path)
        return browser

    yield open_page
    assert [event["request"]["url"] for event in browser.heard("Network.requestWillBeSent")] == [path.as_uri()]
    assert browser.heard("Runtime.exceptionThrown") + browser.heard("Log.entryAdded") == []


def kernel(error=1e-7, ops=("add",), code="code", file="model.py", drift=1e-6):
    return KernelCheck(ops, file, 1, "float32[4]", error, 0.5, drift, code)


def test_a_real_check_shows_its_fault_and_each_kernels_source(show):
    def f(x):
        return pg.log(x @ x - 9)

    report = pg.check(f, pg.ones((4, 4), device="cpu"))
    page = show(report)
    assert page.each(".fault .kind") == ["nonfinite"]
    assert page.each(".fault .source") == ["return pg.log(x @ x - 9)"]
    assert page.each(".code") == [x.code for x in report.kernels] and "define" in report.kernels[0].code


def test_the_plot_is_logarithmic_and_has_room_for_zero_and_nan(show):
    page = show(Report("cpu", [kernel(x, drift=x) for x in (0, 1e-9, 1e-6, 1e-3, math.inf, math.nan)], []))
    (frame,), dots = (page.each(x, "x.getBoundingClientRect().toJSON()") for x in ("svg", "circle"))
    zero, small, middle, large, infinite, nan = (dot["y"] for dot in dots)
    assert frame["bottom"] > zero > small > middle > large > infinite == nan > frame["top"]
    assert small - middle == pytest.approx(middle - large, abs=1)
    assert [dot["x"] for dot in dots] == sorted({dot["x"] for dot in dots})
    assert page.each("polyline", "x.points.length") == [6]


def test_among_hundreds_of_kernels_the_plot_and_the_filters_lead_to_one(show):
    kernels = [kernel(ops=("tanh" if n % 100 == 7 else "add",), code=f"source {n % 3}") for n in range(600)]
    page = show(Report("cpu", kernels, [Fault("wrong", "add", "model.py", 1, 431, ("add",), "It is off.")]))

    def visible(selector, expression):
        return [x for x in page.each(selector, f"x.checkVisibility() && {expression}") if x]

    assert visible(".code", "x.textContent") == []
    page.click("#search")
    page.call("Input.insertText", text="TANH model")
    assert visible(".kernel", "x.id") == [f"k{n}" for n in range(7, 600, 100)]
    page.click("svg .faulty circle")
    assert visible(".code", "x.textContent") == ["source 2"]
    assert 0 <= page.each("#k431", "x.getBoundingClientRect().top")[0] < page.value("innerHeight")
    page.click("#k107 summary")
    assert visible("#k107 .code", "x.textContent") == ["source 2"]
    page.each("#search", "x.value = ''")
    page.click("#only-faults")
    assert visible(".kernel", "x.id") == ["k431"]


def test_users_names_and_lines_stay_text(show, tmp_path):
    file = tmp_path / f"{MARKUP}\x1b.py"
    file.write_text(LINE)
    fault = Fault("wrong", MARKUP, str(file), 1, 0, (MARKUP,), MARKUP + "\udcff")
    page = show(Report(MARKUP, [kernel(ops=(MARKUP,), code=LINE, file=str(file))], [fault]))
    assert page.each("img") == [] and len(page.each("script")) == 1
    assert page.value("document.title") == f"parigrad check: 1 fault in 1 kernel on {MARKUP}"
    assert page.each(".source, .code") == [LINE] * 3
    assert page.each(".place") == [f"{tmp_path}/{MARKUP}\\x1b.py:1"] * 2
    assert page.each(".fault p:last-child") == [MARKUP + "\\udcff"]
    assert MARKUP in page.each("svg title")[0]


def test_a_report_of_no_kernels_is_a_page_too(show):
    assert show(Report("cpu", [], [])).each("h1") == ["No fault in 0 kernels on cpu"]
