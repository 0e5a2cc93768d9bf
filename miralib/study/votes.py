"""The file of votes: one JSON object a line, each with its version, and only ever added to."""

import codecs
import json
import os
import re
import unicodedata
from dataclasses import asdict, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

import pydantic
from filelock import FileLock

from miralib.config import Whole, config, parse
from miralib.errors import MiraError
from miralib.store import PLAIN

Choice = Literal["left", "neutral", "right"]
LOCK_SECONDS = 30
# Between votes: the marks of files that were joined, and those of a JSON array.
_BLANK = re.compile(r"[\s\ufeff\x1a,\[\]]*")


@config
class Vote:
    """One rater's answers on one pair of arms in one scene."""

    study: str  # the id of the study
    rater: Annotated[str, pydantic.Field(min_length=1)]  # as they named themselves
    scene: Whole  # its number in the study
    left: str  # the arm that was shown on the left
    right: str  # and on the right
    choices: dict[str, Choice]  # by criterion
    time: str  # ISO 8601, in UTC
    simulated: bool = False  # drawn by `simulate`, and cast by nobody

    def __post_init__(self) -> None:
        if not self.simulated:
            datetime.fromisoformat(self.time)

    @property
    def moment(self) -> datetime:
        """Its `time`, however that is spelt."""
        moment = datetime.fromisoformat(self.time)
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)

    @property
    def comparison(self) -> tuple[int, frozenset[str]]:
        return self.scene, frozenset((self.left, self.right))


def rater_name(text: str) -> str:
    """The same for a name that is typed again with other capitals or spaces."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def append(path: Path, vote: Vote) -> None:
    """Add a vote, which is on the disk when this returns. Other processes may do so at once."""
    if vote.simulated:
        raise MiraError("A simulated vote is never written to a file of votes.")
    # It starts a line of its own even after a torn one. ASCII survives any editor.
    line = json.dumps({"format_version": PLAIN.version, **asdict(vote)}) + "\n"
    with _lock(path), path.open("a+b") as file:
        file.seek(0)
        old = file.read()
        encoding = _encoding(old)
        newline = "\n".encode(encoding)
        half = b"\0" * (len(old) % len(newline))  # of a UTF-16 character that was torn
        gap = half + newline if half or (old and not old.endswith(newline)) else b""
        file.write(gap + line.encode(encoding))
        file.flush()
        os.fsync(file.fileno())


def read(path: Path) -> tuple[list[Vote], list[int]]:
    """The votes in a file, and the numbers of the lines that hold anything else.

    Objects are found wherever they begin, so line ends and layout do not matter.
    """
    try:
        data = path.read_bytes()
    except OSError as error:
        raise MiraError(f"Cannot read the votes in {path}: {error.strerror}.") from error
    text, decoder = data.decode(_encoding(data), "replace"), json.JSONDecoder()
    votes, damaged, place = [], set(), 0
    while (place := _BLANK.match(text, place).end()) < len(text):  # type: ignore[union-attr]
        try:
            record, end = decoder.raw_decode(text, place)
        except ValueError:
            record = None
        if vote := _vote(record, path):
            votes.append(vote)
            place = end
        else:
            damaged.add(text.count("\n", 0, place) + 1)
            following = re.compile(r"[{\n]").search(text, place + 1)
            place = following.start() if following else len(text)
    return votes, sorted(damaged)


def _vote(record: object, path: Path) -> Vote | None:
    if not isinstance(record, dict) or "format_version" not in record:
        return None
    version = record.pop("format_version")
    values = PLAIN.upgraded(record, version, path)
    try:
        known = {field.name for field in fields(Vote)}  # a teacher may have added notes
        return parse(Vote, {name: x for name, x in values.items() if name in known}, path)
    except MiraError:
        return None


def _encoding(data: bytes) -> str:
    """UTF-8, unless Notepad or PowerShell has saved the file as "Unicode"."""
    marks = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
    return marks.get(data[:2], "utf-8")


def _lock(path: Path) -> FileLock:
    return FileLock(path.with_name(f".{path.name}.lock"), LOCK_SECONDS)
