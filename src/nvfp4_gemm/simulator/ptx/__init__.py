"""Reading PTX and translating it to Python."""
