"""One file per export format, their verification, and the Hub."""
