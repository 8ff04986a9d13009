"""Reads users' files as text or as records. Whatever is wrong is refused with its file and line.

PyArrow decompresses, and reads Parquet. JSON and CSV are parsed by Python's own modules, because
PyArrow's readers name no line, refuse JSON whose unused keys vary in type, and take a stray quote
in a CSV for the start of a value that swallows the following rows.
"""
