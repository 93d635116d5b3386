"""What only the compiled module has. Its other functions have the signatures of those in reference.py."""

from typing import Literal

class JsonLinesScanner:
    """Cuts JSON lines into columns, and remembers the strings that it has seen. `sources/scan.py` is its only user."""

    def scan(
        self, lines: bytes | memoryview, /
    ) -> list[tuple[bytes, Literal["strings", "ints", "other"], bytes, bytes, bytes, bytes]] | None:
        """Cut whole lines into columns. The lines are valid only if a parser accepts every `key` and `json` below.

        Returns:
            None if some line is not one object, has a key twice or is nested more than 64 deep, or if the scanner has
            seen more than 128 keys. The scanner then forgets everything. Otherwise there is a tuple for each field, in
            the order of first appearance:

            key: The field's name, as a JSON string.
            kind: "strings" or "ints" if, apart from nulls, the field holds only lists of those, and some item. The
                ints must fit 32 bits. Any other field is "other".
            missing: A byte for each line, which is 0, or 1 for null, or 2 if the line lacks the field.
            json: A JSON array. For "other" it has each line's value, or null, and the scanner forgets the field's
                strings. For "strings" it has the new strings, which take the field's next numbers, counting from 0. A
                string may come more than once. For "ints" it is empty.
            lengths: An int64 for each line, the length of its list. This and `items` are empty for "other".
            items: An int32 for each item of the lists: the int, or the number of the string.
        """
