"""Writes small PDF and Word files byte by byte, and folders of documents."""

import io
import zipfile
from xml.sax.saxutils import escape

import numpy as np

_WORDS = ["ocean", "tides", "water", "sailing", "moon", "sun", "rain", "planet", "bread", "tea", "honey", "fruit"]
_W = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
SCAN = "q 612 0 0 792 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q"
"""A page that is one picture."""


def write_files(folder, files):
    """Writes texts or bytes under their relative names, and returns the folder."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def article(number, sections=3, paragraphs=2, sentences=2):
    """Returns a Markdown document of random words."""
    random = np.random.default_rng(number)
    blocks = [f"# Article {number}"]
    for section in range(sections):
        blocks.append(f"## Part {section}")
        for _ in range(paragraphs):
            blocks.append(" ".join(f"The {' '.join(random.choice(_WORDS, 6))}." for _ in range(sentences)))
    return "\n\n".join(blocks)


def articles(count, **shape):
    return {f"article-{number:02}.md": article(number, **shape) for number in range(count)}


def pdf_line(text, y, size=10, x=72):
    literal = text.replace("(", r"\(").replace(")", r"\)")
    return f"BT /F1 1 Tf {size} 0 0 {size} {x} {y} Tm ({literal}) Tj ET\n"


def pdf(pages, is_locked=False):
    """Returns a PDF whose pages have these content streams, in Courier."""
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Courier /Encoding /WinAnsiEncoding >>",
    ]
    for stream in pages:
        resources = "/MediaBox [0 0 612 792] /Resources << /Font << /F1 3 0 R >> >>"
        objects.append(f"<< /Type /Page /Parent 2 0 R {resources} /Contents {len(objects) + 2} 0 R >>")
        objects.append(f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream")

    text = "%PDF-1.4\n"
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    lock = ""
    if is_locked:
        lock = f"/ID [<00> <00>] /Encrypt << /Filter /Standard /V 1 /R 2 /P -1 /O <{'1' * 64}> /U <{'2' * 64}> >>"
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {lock} >>\nstartxref\n{len(text)}\n%%EOF\n"
    return (text + table + trailer).encode("cp1252")


def word_run(text):
    return f'<w:r><w:t xml:space="preserve">{escape(text)}</w:t></w:r>'


def word_paragraph(text, style=None, list_level=None):
    properties = f'<w:pStyle w:val="{style}"/>' if style else ""
    if list_level is not None:
        properties += f'<w:numPr><w:ilvl w:val="{list_level}"/><w:numId w:val="1"/></w:numPr>'
    return f"<w:p><w:pPr>{properties}</w:pPr>{word_run(text)}</w:p>"


def word_table(rows):
    cells = ["".join(f"<w:tc>{word_paragraph(cell)}</w:tc>" for cell in row) for row in rows]
    return "<w:tbl>" + "".join(f"<w:tr>{row}</w:tr>" for row in cells) + "</w:tbl>"


def docx(body, footnote=""):
    """Returns a Word file. Its styles have German ids, as a German Word writes them. Its list is numbered outside."""
    style_names = {"Titel": "Title", "berschrift2": "heading 2", "Verzeichnis1": "toc 1"}
    styles = "".join(
        f'<w:style w:type="paragraph" w:styleId="{key}"><w:name w:val="{name}"/></w:style>'
        for key, name in style_names.items()
    )
    levels = "".join(
        f'<w:lvl w:ilvl="{level}"><w:numFmt w:val="{kind}"/></w:lvl>'
        for level, kind in enumerate(["decimal", "bullet"])
    )
    parts = {
        "document": f"<w:body>{body}</w:body>",
        "styles": styles,
        "footnotes": f'<w:footnote w:id="2">{word_paragraph(footnote)}</w:footnote>',
        "numbering": f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>'
        '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>',
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, xml in parts.items():
            archive.writestr(f"word/{name}.xml", f'<w:{name} xmlns:w="{_W}">{xml}</w:{name}>')
    return buffer.getvalue()
