"""How large the parts of a file may be. Past these a file is damaged or hostile, and is refused quickly."""

CELL_CHARACTERS = 10_000_000
LINE_CHARACTERS = 50_000_000
JSON_DEPTH = 100
# JSON documents and spreadsheets are read whole.
DOCUMENT_BYTES = 2 << 30
