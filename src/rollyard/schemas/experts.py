"""Reading, cutting and joining the experts that tokens were routed to. Pure, and without numpy."""

import base64

from rollyard.schemas.records import RoutedExperts

_ITEM_BYTES = {"uint8": 1, "uint16": 2}


def from_bytes(data: bytes, item_bytes: int, start: int, shape: tuple[int, int, int]) -> RoutedExperts:
    """From little-endian integers of any size, to the smallest type that holds them."""
    tokens, layers, chosen = shape
    count = tokens * layers * chosen
    if start < 0 or min(shape) < 0 or len(data) != count * item_bytes:
        raise ValueError(f"{len(data)} bytes from position {start} do not fit the shape {shape}")
    needed = item_bytes
    while needed > 1 and data[needed - 1 :: item_bytes] == bytes(count):
        needed -= 1
    if needed > 2:
        raise ValueError("an expert's number is not between 0 and 65535")
    return RoutedExperts(
        start=start,
        shape=shape,
        dtype="uint8" if needed == 1 else "uint16",
        data=base64.b64encode(_resized(data, item_bytes, needed)).decode(),
    )


def since(experts: RoutedExperts, position: int) -> RoutedExperts:
    """Without the tokens before `position`."""
    tokens, layers, chosen = experts.shape
    dropped = min(position - experts.start, tokens)
    if dropped <= 0:
        return experts
    data = base64.b64decode(experts.data)[dropped * layers * chosen * _ITEM_BYTES[experts.dtype] :]
    return RoutedExperts(
        start=experts.start + dropped,
        shape=(tokens - dropped, layers, chosen),
        dtype=experts.dtype,
        data=base64.b64encode(data).decode(),
    )


def until(experts: RoutedExperts, position: int) -> RoutedExperts:
    """Only the tokens before `position`."""
    tokens, layers, chosen = experts.shape
    kept = max(0, position - experts.start)
    if kept >= tokens:
        return experts
    data = base64.b64decode(experts.data)[: kept * layers * chosen * _ITEM_BYTES[experts.dtype]]
    return experts.model_copy(update={"shape": (kept, layers, chosen), "data": base64.b64encode(data).decode()})


def joined(parts: list[RoutedExperts]) -> RoutedExperts:
    """An earlier part wins where two overlap. The result ends at a gap, so that every row stays at its position."""
    first = parts[0]
    row_shape = first.shape[1:]
    item_bytes = max(_ITEM_BYTES[part.dtype] for part in parts)
    end = first.start
    pieces = []
    for part in parts:
        if part.start > end or part.shape[1:] != row_shape:
            break
        new = since(part, end)
        pieces.append(_resized(base64.b64decode(new.data), _ITEM_BYTES[new.dtype], item_bytes))
        end += new.shape[0]
    return from_bytes(b"".join(pieces), item_bytes, first.start, (end - first.start, *row_shape))


def _resized(data: bytes, old_bytes: int, new_bytes: int) -> bytes:
    """The same little-endian integers, each in `new_bytes` bytes."""
    if old_bytes == new_bytes:
        return data
    resized = bytearray(len(data) // old_bytes * new_bytes)
    for place in range(min(old_bytes, new_bytes)):
        resized[place::new_bytes] = data[place::old_bytes]
    return bytes(resized)
