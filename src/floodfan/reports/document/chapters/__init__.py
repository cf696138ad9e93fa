"""The chapters of the scheme document. Each module turns a scheme into blocks."""
