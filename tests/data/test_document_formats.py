"""What each format's reader makes of a file, and where a document is cut."""

import gzip
import random
import sys
from pathlib import Path

import numpy as np
import pytest

from macft.data.documents import read_documents, split_into_passages
from macft.data.documents.formats import word
from macft.data.documents.passages import tokenize_document
from macft.errors import MacftError
from macft.models.base import open_model
from macft.models.tokenization import long_texts
from tests.support import tiny
from tests.support.document_files import (
    SCAN,
    article,
    docx,
    pdf,
    pdf_line,
    word_paragraph,
    word_run,
    word_table,
    write_files,
)


@pytest.fixture
def read(tmp_path):
    def document(name, content, **options):
        (only,) = read_documents(write_files(tmp_path, {name: content}) / name, **options)
        return only

    return document


@pytest.fixture(scope="module", params=["byte level", "sentencepiece"])
def tokenizer(request, tiny_model, tmp_path_factory):
    if request.param == "byte level":
        return open_model(str(tiny_model())).tokenizer
    folder = tiny.make_model(tmp_path_factory.mktemp("pieces"), tokenizer=tiny.sentencepiece_tokenizer())
    return open_model(str(folder)).tokenizer


def headings(document):
    return [(block.level, block.heading) for block in document.content.blocks if block.heading]


MARKDOWN = "Tides\n=====\n\nThey turn.\n\n```sh\n# not a heading\n\nls\n```\n\n## Café\n\n    # code\n\n#hashtag"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.md", MARKDOWN),
        ("a.MD", "\ufeff\r\n" + MARKDOWN.replace("\n", "\r\n") + "\r\n\r\n"),
        ("a.markdown", MARKDOWN.encode("utf-16")),
        ("a.md", MARKDOWN.encode("cp1252")),
        ("a.md.gz", gzip.compress(MARKDOWN.encode())),
        ("a.md", f"---\ntitle: Other\ntags:\n  - sea\n---\n{MARKDOWN}"),
        ("a.mdx", f"+++\ndraft = true\n+++\n\n{MARKDOWN}"),
    ],
    ids=["plain", "windows", "utf-16", "cp1252", "gzip", "yaml", "toml"],
)
def test_markdown_stays_as_typed(name, content, read):
    document = read(name, content)
    assert document.text == MARKDOWN
    assert headings(document) == [(1, "Tides"), (2, "Café")]


def test_front_matter_gives_a_title_and_prose_between_rules_is_none(read, tokenizer):
    document = read("a.md", "---\ntitle: 'Tides: a guide'\n---\n\nThey turn.\n\n## Moon\n\nIt pulls.")
    assert document.text.startswith("# Tides: a guide\n\nThey turn.")
    last = split_into_passages(document, tokenizer, len(tokenizer.encode([document.text])[0]) - 1)[-1]
    assert (last.line, last.headings) == (7, ("Tides: a guide", "Moon"))
    prose = "---\nNote: the tide turns.\nIt does so twice a day.\n---\nMore."
    assert read("b.md", prose).text == prose
    assert read("c.md", f"![a](data:image/png;base64,{'A' * 999})").text == "![a](data:image/png;base64,)"


PAGE = """<!DOCTYPE html><html><head><title>Site</title><style>p {color: red}</style></head><body>
<header><a href="/">Home</a></header><nav><ul><li>Menu</ul></nav><script>let a = "<p>no</p>"</script>
<h1>Tides <a class="headerlink" href="#tides">¶</a></h1><!-- a comment -->
<p>They <b>turn</b>
   twice&nbsp;a day &amp; night.<br>At 10<sup>3</sup> ports, <s>not</s> <code>all</code>.<span hidden>Unseen</span>
<ol start="3"><li>Ebb<ul><li><p>slow</p></li><li>fast</ul><li>Flood</ol>
<table><caption>Heights</caption><tr><th>Port<th colspan="2">Metres<tr><td rowspan="2">Dover<td>5<td>6<tr><td>a|b<td>7
</table><h2><button aria-expanded="false">Why?</button></h2>
<table><tr><td><p>The moon.</p></table><pre>def pull():
    # hard
    pass</pre><button>Copy</button>Loose words<footer>© Us</footer></body></html>"""


def test_html_gives_its_content_and_nothing_of_the_site(read):
    document = read("a.HTML", PAGE)
    assert document.text == (
        "# Tides\n\nThey turn twice a day & night.\nAt 10^3 ports, ~~not~~ `all`.\n\n"
        "3. Ebb\n   - slow\n   - fast\n4. Flood\n\n"
        "Heights\n\n| Port | Metres |  |\n| --- | --- | --- |\n| Dover | 5 | 6 |\n| Dover | a\\|b | 7 |\n\n"
        "## Why?\n\nThe moon.\n\n```\ndef pull():\n    # hard\n    pass\n```\n\nLoose words"
    )
    assert headings(document) == [(1, "Tides"), (2, "Why?")]
    page = "<title>Moon</title><div>Sidebar</div><main><p>It pulls.</p></main>After"
    assert read("b.htm", page).text == "# Moon\n\nIt pulls."
    assert read("e.html", "<table>Stray<tr><td>a<td>b</table>").text == "Stray\n\na\n\nb"
    assert read("c.html", "<div>" * 1500 + "Deep" + "</div>" * 1500 + "End").text == "Deep\n\nEnd"
    assert read("d.html", "<html><body><p>In</p></body></html><p>After the end</p>").text == "In\n\nAfter the end"


@pytest.mark.parametrize(
    ("declared", "saved", "text"),
    [
        ("shift_jis", "shift_jis", "潮の満ち引き"),
        ("windows-1251", "cp1251", "Приливы"),
        ("iso-8859-1", "utf-8", "Café"),
    ],
)
def test_html_is_read_in_its_charset_unless_it_was_saved_again_as_utf8(declared, saved, text, read):
    assert read("a.html", f'<meta charset="{declared}"><p>{text}</p>'.encode(saved)).text == text


def test_word_gives_headings_lists_tables_footnotes_and_accepted_changes(read):
    changed = f"<w:ins>{word_run('twice')}</w:ins><w:del><w:r><w:delText>once</w:delText></w:r></w:del>"
    body = [
        word_paragraph("Tides", "Titel"),
        word_paragraph("Ports 2", "Verzeichnis1"),
        f'<w:p>{word_run("They turn <b> ")}{changed}<w:r><w:footnoteReference w:id="2"/></w:r></w:p>',
        word_paragraph("Ports", "berschrift2"),
        word_paragraph("Ebb", list_level=0),
        word_paragraph("slow", list_level=1),
        word_paragraph("Flood", list_level=0),
        word_table([["Port", "Metres"], ["Dover", "5"]]),
    ]
    assert read("a.DOCX", docx("".join(body), footnote="Mostly.")).text == (
        "# Tides\n\nThey turn <b> twice[1]\n\n## Ports\n\n1. Ebb\n   - slow\n2. Flood\n\n"
        "| Port | Metres |\n| --- | --- |\n| Dover | 5 |\n\n1. Mostly."
    )


def report_page(number, lines):
    furniture = pdf_line("Harbour report", 760, size=8) + pdf_line(f"Page {number} of 3", 40, size=8)
    return "".join(pdf_line(*line) for line in lines) + furniture


def test_pdf_gives_paragraphs_across_lines_and_pages(read, tokenizer):
    pages = [
        [
            ("Harbour report", 700, 20),
            ("The well-known tide comes in from the At-", 670),
            ("lantic, twice a day, as it is very well-", 658),
            ("known to all who sail these waters here.", 646),
            ("A second paragraph begins after this gap", 620),
            ("and goes on to the end of the page, over", 608),
        ],
        [("the break.", 700), ("Ports", 660, 14), ("• Dover", 630), ("• Calais", 618)],
        [("The last page has 3 ships, and no more.", 700)],
    ]
    document = read("a.PDF", pdf([report_page(number, lines) for number, lines in enumerate(pages, 1)]))
    assert document.text == (
        "# Harbour report\n\nThe well-known tide comes in from the Atlantic, twice a day, as it is very well-known to "
        "all who sail these waters here.\n\nA second paragraph begins after this gap and goes on to the end of the "
        "page, over the break.\n\n## Ports\n\n- Dover\n- Calais\n\nThe last page has 3 ships, and no more."
    )
    passages = split_into_passages(document, tokenizer, 8)
    assert [passage.page for passage in passages if "Dover" in passage.text or "ships" in passage.text] == [2, 3]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.pdf.gz", pdf([pdf_line("The tide turns.", 700)])), ("a.docx.GZ", docx(word_paragraph("The tide turns.")))],
    ids=["pdf", "word"],
)
def test_a_gzipped_document_is_unpacked(read, name, content):
    assert read(name, gzip.compress(content)).text == "The tide turns."


def test_pdf_keeps_lines_that_only_look_like_running_heads(read):
    pages = [pdf_line(f"Berth {number} is free.", 720) + pdf_line("Ask the master.", 690) for number in range(1, 5)]
    text = read("a.pdf", pdf(pages)).text
    assert text.count("Ask the master.") == text.count("is free.") == 4


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("scan.pdf", pdf([SCAN, SCAN + "\n" + pdf_line("Scanned by Acme", 20)]), "A scan needs OCR"),
        ("locked.pdf", pdf([pdf_line("Secret", 700)], is_locked=True), "password"),
        ("broken.pdf", "<html>Not found</html>", "damaged"),
        ("locked.docx", b"\xd0\xcf\x11\xe0" + bytes(600), "password"),
        ("broken.docx", docx(word_paragraph("Tides"))[:-30], "damaged"),
        ("old.doc", b"\xd0\xcf\x11\xe0" + bytes(600), "Save as .docx"),
        ("binary.md", b"a\0b\0\0\x01", "not text"),
        ("blank.md", "---\ntitle: Blank\n---\n \n", "no text"),
        ("empty.html", "</body>", "no text"),
        ("pictures.docx", docx(""), "no text"),
        ("app.html", "<title>App</title><script>start()</script>", "no text"),
        ("deep.html", "<div>" * 3000 + "Lost", "nested too deeply"),
        ("merged.html", "<table>" + f"<tr><td rowspan=50>{'a' * 9000}<td>b" * 99, "over the limit"),
        (".evicted.pdf.icloud", "x", "iCloud"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value[-7:] else "",
)
def test_a_file_that_gives_no_text_is_named_with_the_reason(name, content, reason, read):
    with pytest.raises(MacftError, match=f"{name}.*{reason}"):
        read(name, content)


def test_a_word_file_that_unpacks_past_the_limit_is_not_unpacked(read, monkeypatch):
    monkeypatch.setattr(word, "MAX_XML_BYTES", 10_000)
    monkeypatch.setattr("zipfile.ZipExtFile.read", None)
    with pytest.raises(MacftError, match="over the limit"):
        read("bomb.docx", docx(word_paragraph("a" * 10_000)))


def test_a_missing_library_is_named_and_markdown_needs_none(read, tmp_path, monkeypatch):
    for package in ("lxml", "mammoth", "pypdfium2"):
        monkeypatch.setitem(sys.modules, package, None)
    assert read("a.md", "Tides").text == read("b.txt", "Tides").text == "Tides"
    with pytest.raises(MacftError, match=r"'data' extra. Run: pip install lxml mammoth pypdfium2"):
        read_documents(write_files(tmp_path, {"c.pdf": "x", "d.docx": "x"}))


def test_cuts_fall_at_headings_then_paragraphs_then_sentences(read, tokenizer):
    document = read("a.md", article(0, sections=4, paragraphs=3, sentences=4))
    sections = document.text.split("\n\n## ")

    def passages_for(parts):
        longest = max(map(len, tokenizer.encode(parts)))
        return split_into_passages(document, tokenizer, longest + 24)

    by_section = passages_for(sections)
    assert [passage.headings for passage in by_section] == [("Article 0", f"Part {number}") for number in range(4)]
    assert all(passage.text.startswith("#") for passage in by_section)
    by_paragraph = passages_for(document.text.split("\n\n"))
    assert len(by_paragraph) == 12
    assert all(passage.text.endswith(".\n\n") for passage in by_paragraph[:-1])
    by_sentence = passages_for(document.text.replace("\n", " ").split(". "))
    assert len(by_sentence) > 12
    assert all(passage.text.rstrip().endswith(".") for passage in by_sentence)
    lines = document.text.split("\n")
    assert all(passage.text.split("\n")[0] in lines[passage.line - 1] for passage in by_sentence)


def test_no_text_is_lost_and_no_passage_is_too_long(read, tokenizer, monkeypatch):
    monkeypatch.setattr(long_texts, "LONG", 600)
    pieces = ["# ", "\n\n", "\n", "- ", "```", "tides ", "Moon. ", "潮。", "🌊", "x" * 70, "  ", "| a | b |\n"]
    chance = random.Random(0)
    for _ in range(12):
        document = read("a.md", "Start " + "".join(chance.choices(pieces, k=200)))
        assert tokenize_document(document, tokenizer).ids.tolist() == tokenizer.encode([document.text])[0]
        limit = chance.choice([1, 5, 40, 5000])
        passages = split_into_passages(document, tokenizer, limit)
        assert "".join(passage.text for passage in passages) == document.text
        assert max(passage.token_count for passage in passages) <= limit


def test_a_special_token_in_a_document_is_plain_text(read, tokenizer):
    document = read("a.md", f"A turn ends in {tokenizer.eos_text} or {tokenizer.eos_text * 2}.")
    ids = tokenize_document(document, tokenizer).ids
    assert not np.isin(tokenizer.eos, ids)
    assert tokenizer.decode(ids.tolist()) == document.text


def test_the_projects_own_docs_are_read_whole():
    folder = Path(__file__).parents[2] / "docs" / "reference"
    for document in read_documents(folder):
        assert document.text == document.path.read_text().rstrip()
        assert document.text.startswith(f"# {document.title}\n")
