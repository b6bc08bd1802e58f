import base64
import csv
import io
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from html import escape
from html.parser import HTMLParser
from pathlib import Path

import matplotlib
import pytest
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from PIL import Image

from servetune.ledger.records.agents import Advice, Reply
from servetune.ledger.records.candidates import Change, Overlap, PatchCheck, Series
from servetune.ledger.records.evidence import Evidence, Gap, Roofline
from servetune.ledger.records.launches import Effect, Metrics, Proof, Round
from servetune.ledger.records.session import Caveat, Curves, Shift, SweepPoint, Trend
from servetune.ledger.workspace import Workspace
from servetune.report import artifact_pages, write_report
from servetune.verdicts.sweep import curve
from support.ledgers import Written, requests

SERVETUNE = [sys.executable, "-m", "servetune"]
HOSTILE = (
    '=HYPERLINK("x") </title></style></pre><script>alert(1)</script><img src=x onerror=alert(1)> "\' '
    "![a](b.png) [c](d) | ``` **e** [bold red]\x1b[31m\x1b]0;title\x07 {{ 7*7 }} é\n# f " + "w" * 200
)
CHROMIUM = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, name):
        return [attributes[name] for _, attributes in self.elements if name in attributes]

    def shape(self):
        return {(tag, *attributes) for tag, attributes in self.elements}


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "wörk space")


def everything(workspace, text="plain", session="written"):
    """A win with every part that a report can have, and `text` wherever outside text can get in."""
    written = Written(workspace, session, name=text[:60], model=text)
    for score in (100, 105, 110):
        written.launch(score=score, engine_version=text, host=text)
    wrong = written.launch(f"{text} wrong", score=190, refusal=text)
    written.rule(f"{text} wrong", "refused", 90, [wrong], reason=text, change=Change(args=(text,)))
    crash = written.launch(f"{text} crash", score=None, cause="server", failure=text, log_tail=text)
    written.rule(f"{text} crash", "unmeasured", None, [crash], reason=text)
    written.launch(f"{text} unbuilt", score=None, cause="server", failure=text, processes=())
    kept = written.keep(text, Effect(answer="unknown", reason=text), changes_numerics=True)
    written.launch(role="sweep", phase="report")
    rungs = [SweepPoint(concurrency=1, throughput=90, interactivity=90), SweepPoint(concurrency=8, fault=text)]
    gap = Gap(reader="log", subject=text, measured=text, cost=text, remedy=text, lane="explore", domain="memory")
    roofline = Roofline(
        bytes_per_token=16 * 10**9, bandwidth_gb_s=4800, ceiling_tokens_per_s=300, baseline_share=0.4, final_share=0.52
    )
    reply = Reply(agent=text, transcript=text, seconds=125, input_tokens=4321, error=text)
    shift = Shift(change_pct=-12, interval_pct=(-15, -9), regressed=True)
    patch = workspace.session_folder(session) / "patches" / "0001-é.patch"
    written.entries += [
        Curves(baseline=curve(rungs), final=None),
        Evidence(gaps=(gap,), roofline=roofline),
        Advice(name="specialist-1", reply=reply),
        Trend(since="before", shift=shift),
        Series(files=(patch,), notes=(f"applies to {text}",)),
        PatchCheck(name=f"{text} wrong", overlap=Overlap(patch=text, verdict="not_better", share=0.75)),
        Caveat(text=text),
    ]
    return written.end(kept)


def folder_of(written):
    return Path(write_report(written.workspace, written.ledger).report.folder)


def read(folder, name):
    return (folder / name).read_text(encoding="utf-8")


def table(folder, name):
    return list(csv.DictReader(io.StringIO(read(folder, f"{name}.csv"))))


def behind(html, figure):
    """The launches that the table is narrowed to by a click on this figure."""
    view = re.search(rf'<a href="#(of-\d+)">{re.escape(figure)}</a>', html)[1]
    rows = [attributes for tag, attributes in Parsed(html).elements if tag == "tbody"]
    return [row["id"].removeprefix("launch-") for row in rows if view in row["class"].split()]


def test_the_page_and_the_markdown_tell_the_same_facts(workspace):
    folder = folder_of(everything(workspace))
    facts = [
        *("+30.0%", "+27.0% to +33.0%", "vllm serve --plain", "plain changes numerics", "Could not tell if it took"),
        *("Shares 75% of its lines", "-12.0% (-15.0% to -9.0%)", "a regression", "ceiling of 300 tokens/s", "52%"),
        *(
            "patches/0001-é.patch",
            "applies to plain",
            "2.1 min",
            "4,321",
            "unknown",
            "up to concurrency 1",
            "vllm, plain",
        ),
    ]
    for text in (Parsed(read(folder, "report.html")).text, read(folder, "report.md")):
        assert [fact for fact in facts if fact not in text] == []
    assert read(folder, "report.html").count("<figure") == 5
    assert [(row["role"], row["launches"]) for row in table(folder, "budget")][:2] == [
        ("baseline", "3"),
        ("screen", "2"),
    ]
    assert [(row["input_tokens"], row["output_tokens"]) for row in table(folder, "agents")] == [("4321", "")]
    assert [row["score"] for row in table(folder, "launches")][3:6] == ["190.0", "", ""]
    assert [(row["outcome"], row["scored"], row["pair"]) for row in table(folder, "launches")][5:7] == [
        ("aborted", "", ""),
        ("complete", "32", "1"),
    ]


def test_figures_lead_to_their_launches_and_launches_to_their_logs(workspace):
    html = read(folder_of(everything(workspace)), "report.html")
    page = Parsed(html)

    assert behind(html, "+30.0%") == ["007", "008", "009", "010", "011", "012"]
    assert behind(html, "133") == ["008", "010", "012"]
    assert behind(html, "+90.0%") == ["004"]
    assert {link[1:] for link in page.values("href") if link.startswith("#")} <= set(page.values("id"))
    logs = {link for link in page.values("href") if link.endswith(".log")}
    assert logs == {f"launches/{n:03}/server.log" for n in range(1, 14) if n != 6}, "006 never started"


def test_outside_text_stays_text_in_every_file(workspace):
    plain, hostile = everything(workspace, "plain\ntext", "a"), everything(workspace, HOSTILE, "b")
    summaries = [write_report(workspace, each.ledger) for each in (plain, hostile)]
    before, after = (Path(summary.report.folder) for summary in summaries)
    markdown = MarkdownIt().enable("table").render

    page = Parsed(read(after, "report.html"))
    assert page.shape() <= Parsed(read(before, "report.html")).shape() | {("span",)}
    assert "<script>alert(1)</script>" in page.text
    assert "\x1b" not in page.text
    for key in ("report", "command"):
        tags = [[tag for tag, _ in Parsed(markdown(artifact_pages(summary)[key][1])).elements] for summary in summaries]
        assert tags[0] == tags[1]
    assert "<script>alert(1)</script>" in Parsed(markdown(read(after, "report.md"))).text
    cells = [cell for file in after.glob("*.csv") for row in table(after, file.stem) for cell in row.values()]
    assert sum(cell.startswith("'=HYPERLINK") for cell in cells) > 10
    assert [cell for cell in cells if re.match(r"\s*[=+@-]", cell) or "\x1b" in cell] == []


def test_the_terminal_shows_text_and_counts_server_starts(workspace):
    written = everything(workspace, HOSTILE)
    Written(workspace, "bare")

    def servetune(*args):
        return subprocess.check_output([*SERVETUNE, *args, "--workspace", workspace.folder], text=True)

    ending, listed = servetune("report", "written"), json.loads(servetune("sessions", "--json"))

    assert "[bold red]" in ending
    assert "\x1b" not in ending
    assert ending.endswith("report.html\n")
    assert len(written.launches) == 13
    assert "12 launches" in ending
    assert [(row["launches"], row["status"]) for row in listed] == [(12, "complete"), (0, "interrupted")]


def test_the_artifact_carries_its_plot(workspace):
    text = artifact_pages(write_report(workspace, everything(workspace).ledger))["report"][1]
    (source,) = Parsed(MarkdownIt().render(text)).values("src")
    image = Image.open(io.BytesIO(base64.b64decode(source.removeprefix("data:image/png;base64,"))))

    assert image.format == "PNG"
    assert (0x0B, 0x62, 0xC4) in [colour for _, colour in image.convert("RGB").getcolors(1 << 16)], "the keep"


@pytest.mark.parametrize(("count", "launches", "resampled"), [(30, 1, True), (29, 1, False), (30, 2, False)])
def test_a_lead_of_one_launch_gets_an_interval_of_request_sampling(workspace, count, launches, resampled):
    written = Written(workspace)
    written.launch(requests=requests(count))
    written.launch(requests=requests(count, 0.5), seed=1)
    own = [written.launch("lead", score=120, requests=requests(count, 1.2)) for _ in range(launches)]
    written.rule("lead", "unconfirmed", 20, own)
    folder = folder_of(written.end())
    report = json.loads(read(folder, "report.json"))
    sampled = report["candidates"][0]["request_sampling"]

    assert report["gain_pct"] == 0
    assert bool(sampled) is resampled
    assert ("request sampling only" in read(folder, "report.html")) is resampled
    assert ("request sampling only" in read(folder, "report.md")) is resampled
    if sampled:
        assert sampled["against"] == "001", "the launch with the same prompts"
        assert 14 < sampled["interval_pct"][0] < 20 < sampled["interval_pct"][1] < 26


@pytest.mark.parametrize(
    ("change", "seen", "answer"),
    [
        (Change(args=("--a",)), {"effect": Effect(answer="yes", reason="read back")}, "yes"),
        (Change(env={"A": "1"}), {"effect": Effect(answer="yes", reason="of another's flag")}, "unknown"),
        (Change(patch="p"), {"proof": Proof(ran=True, detail="it read the file")}, "yes"),
        (Change(patch="p"), {"proof": Proof(ran=None, detail="no sign")}, "unknown"),
    ],
)
def test_a_keep_that_was_not_seen_to_take_effect_is_doubted(workspace, change, seen, answer):
    written = Written(workspace)
    written.launch("a", **seen)
    summary = write_report(workspace, written.end(written.keep("a", change=change)).ledger)

    assert summary.report.candidates[0].took_effect.answer == answer
    for doubt in ("was not seen to take effect", "The server did not show that"):
        assert (doubt in artifact_pages(summary)["report"][1]) is (answer != "yes")


def test_a_kept_flag_is_not_doubted_for_another_in_its_stack(workspace):
    written, unseen = Written(workspace), Effect(answer="unknown", reason="--b: the server does not report it")
    written.launch("a", effect=unseen, own_effects={"a": Effect(answer="yes", reason="--a: read back"), "b": unseen})
    summary = write_report(workspace, written.end(written.keep("a", change=Change(args=("--a",)))).ledger)

    assert summary.report.candidates[0].took_effect == Effect(answer="yes", reason="--a: read back")


def test_a_recipe_that_holds_a_program_is_shown_on_one_line(workspace):
    written = Written(workspace)
    written.launch("a")
    change = Change(prepare=("python", "-c", "import sys\nprint(sys.argv)", "W8A8"))
    summary = write_report(workspace, written.end(written.keep("a", change=change)).ledger)

    assert summary.report.candidates[0].change == "from python -c <a script> W8A8"


def test_a_drifting_baseline_is_doubted(workspace):
    written = Written(workspace)
    for score in (100, 110, 121):
        written.launch(score=score)
    page = Parsed(read(folder_of(written.end()), "report.html")).text

    assert "the defaults stand" in page
    assert "The baseline drifted by +21.0%. Pairs cancel" in page


def test_a_failed_baseline_shows_why_and_no_figure(workspace):
    written = Written(workspace)
    written.launch(score=None, cause="server", failure="it exited", log_tail="no such model")
    folder = folder_of(written.end(status="failed", reason="the baseline failed\nno such model"))
    html = read(folder, "report.html")

    assert "<pre>no such model</pre>" in html.partition("</header>")[0]
    assert "<figure" not in html
    assert json.loads(read(folder, "report.json"))["gain_pct"] is None


def test_a_session_that_launched_nothing_has_a_page(workspace):
    assert "No result: the session was interrupted" in read(folder_of(Written(workspace)), "report.html")


@pytest.mark.parametrize("line", ["- a", "+ a", "1. a", "2) a", "---", "> a", "# a", "-3.0% a"])
def test_a_warning_opens_no_block_in_markdown(workspace, line):
    written = Written(workspace)
    written.entries.append(Caveat(text=line))

    assert f"<li>{escape(line)}</li>" in MarkdownIt().render(read(folder_of(written.end()), "report.md"))


def test_a_plot_that_cannot_be_drawn_costs_only_itself(workspace, monkeypatch, caplog):
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: 1 / 0)
    summary = write_report(workspace, everything(workspace).ledger)
    folder = Path(summary.report.folder)

    assert json.loads(read(folder, "report.json"))["gain_pct"] == 30
    assert "+90.0%" in read(folder, "report.html")
    assert "<figure" not in read(folder, "report.html")
    assert "data:image" not in artifact_pages(summary)["report"][1]
    assert "could not be drawn" in caplog.text


def test_each_dot_leads_to_its_launch(workspace):
    written = Written(workspace)
    written.launch()
    points = [SweepPoint(concurrency=n, throughput=90 * n, interactivity=90 / n) for n in (1, 2)]
    rounds = [Round(concurrency=p.concurrency, metrics=Metrics(output_tokens_per_s=p.throughput)) for p in points]
    written.launch(role="sweep", score=None, rounds=rounds)
    written.entries.append(Curves(baseline=curve(points), final=None))
    folder = folder_of(written.end())
    figures = re.findall("<figure.*?</figure>", read(folder, "report.html"), re.DOTALL)

    assert [Parsed(each).values("href") for each in figures] == [["#launch-001"], ["#launch-002"] * 2]
    assert [(row["round"], row["concurrency"]) for row in table(folder, "rounds")[1:]] == [("1", "1"), ("2", "2")]
    assert [row["throughput"] for row in table(folder, "sweep")] == ["90.0", "180.0"]


@pytest.mark.filterwarnings("error")
def test_plots_keep_names_as_text_and_leave_no_trace_in_any_thread(workspace, monkeypatch, caplog):
    monkeypatch.setitem(matplotlib.rcParams, "text.usetex", True)
    name, before = "$a^$ 日本語 हिन्दी", matplotlib.rcParams.copy()
    sessions = [everything(workspace, name, session) for session in "abc"]
    with ThreadPoolExecutor(3) as threads:
        summaries = list(threads.map(lambda each: write_report(workspace, each.ledger), sessions))
        texts = [pages["report"][1] for pages in threads.map(artifact_pages, summaries)]

    assert all(f">{name}</text>" in read(Path(each.report.folder), "report.html") for each in summaries)
    assert all("data:image/png" in text for text in texts)
    assert matplotlib.rcParams.copy() == before
    assert caplog.text == ""


def test_a_large_session_has_a_small_page_and_whole_tables(workspace):
    written = Written(workspace)
    for n in range(1500):
        written.rule(f"v{n}", "not_better", -n / 100, [written.launch(f"v{n}")])
    folder = folder_of(written.end(written.keep("winner")))
    html = read(folder, "report.html")

    assert len(html) < 400_000
    assert len(behind(html, "+30.0%")) == 6
    assert "has 1401 more" in html
    assert (len(table(folder, "launches")), len(table(folder, "candidates"))) == (1506, 1501)


@pytest.mark.services
def test_the_page_asks_for_nothing_and_fits_a_phone(workspace):
    from playwright.sync_api import sync_playwright

    address, asked = (folder_of(everything(workspace, HOSTILE)) / "report.html").as_uri(), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path="/usr/bin/chromium", args=CHROMIUM)
        page = browser.new_page(viewport={"width": 360, "height": 740})
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: asked.append(message.text))  # what the page's own policy blocks
        page.goto(address)
        width = page.evaluate("document.documentElement.scrollWidth")
        page.click("h1 a")
        shown = page.locator(".launch:visible").count()
        page.click('figure a[href="#launch-004"]')
        reached = page.locator(".launch:target").get_attribute("id")

    assert asked == [address]
    assert width == 360
    assert shown == 6
    assert reached == "launch-004"
