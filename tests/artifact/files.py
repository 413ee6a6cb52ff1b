"""Taking a saved file apart and putting it together again, by docs/file-format.md alone."""

import hashlib
import json

BLANK = b"0" * 64


def split(raw):
    """The header, with the model's document parsed, and the tensors' bytes."""
    end = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:end])
    header["__metadata__"]["model"] = json.loads(header["__metadata__"]["model"])
    return header, raw[end:]


def header_text(header):
    metadata = header.get("__metadata__")
    if isinstance(metadata, dict) and "model" in metadata:
        metadata = metadata | {"sha256": BLANK.decode(), "model": json.dumps(metadata["model"])}
        header = header | {"__metadata__": metadata}
    return json.dumps(header).encode()


def signed(text, data):
    """A file whose checksum is right, whatever it holds."""
    text += b" " * (-(8 + len(text)) % 64)
    raw = len(text).to_bytes(8, "little") + text + data
    return raw.replace(BLANK, hashlib.sha256(raw).hexdigest().encode(), 1)


def forge(source, target, change):
    """Copy a file, with `change(document)` applied and the checksum made right."""
    header, data = split(source.read_bytes())
    change(header["__metadata__"]["model"])
    target.write_bytes(signed(header_text(header), data))
    return target


def nodes(graph, op):
    """The nodes of an op, inside fused nodes too."""
    found = [node for node in graph["nodes"] if node["op"] == op]
    for fusion in (node["fusion"] for node in graph["nodes"] if "fusion" in node):
        found += [x for key in ("subgraph", "body") if fusion[key] for x in nodes(fusion[key], op)]
    return found
