"""Reads documents: Markdown, text, HTML, PDF and Word files.

`finding` lists the files of a folder or a pattern. `collection` reads them with the readers in `formats`, each into a
`Document` whose text is Markdown, and sums up what was left out. `passages` cuts a document to a token limit.
"""

from macft.data.documents.collection import DocumentFiles, find_documents, read_documents
from macft.data.documents.document import Document
from macft.data.documents.passages import Passage, split_into_passages

__all__ = ["Document", "DocumentFiles", "Passage", "find_documents", "read_documents", "split_into_passages"]
