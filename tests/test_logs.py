"""Key logs as recorders write them: each is read rightly, or refused with its cause."""

import json
from datetime import datetime, timedelta

import numpy as np
import openpyxl
import pytest

from miralib import KEYS, MiraError
from miralib.data.keynames import _TABLE, key_name
from miralib.data.logs import LogOptions, read_log
from miralib.play.keyboard import key_row
from miralib.play.page import bindings

TIMES = np.arange(6) / 10
HELD = [[], ["W"], ["W", "Space"], ["Space"], [], []]
PRESSES = "time,key,event\n0.1,W,down\n0.2,Space,down\n0.25,W,up\n0.4,Space,up\n"
OBJECTS = [dict(zip(("time", "key", "event"), x.split(","), strict=True)) for x in PRESSES.split()]
FORMS = {
    "array.json": json.dumps(OBJECTS[1:]),
    "indented.json": json.dumps({"events": OBJECTS[1:]}, indent=2),
    "lists.json": json.dumps(HELD),
    "on-off.csv": PRESSES.replace("down", "ON").replace("up", "off"),
    "clock.csv": PRESSES.replace("0.", "00:00:00."),
    "iso.csv": PRESSES.replace("0.", "2026-05-03T14:00:00.") + "2026-05-03 16:00:00+02:00,,start",
    "presses.csv": PRESSES,
    "excel.CSV": "\ufeff" + PRESSES.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
    "case.csv": PRESSES.upper().replace(",W,", ",w,"),
    "titled.csv": "Séance du 3 mai, à Orléans\n\n" + PRESSES.replace("up\n", "up\n\n,,\n"),
    "titled-semicolons.csv": "Keys;;\n" + PRESSES.replace(",", ";").replace(".", ","),
    "sep.csv": "sep=;\n" + PRESSES.replace(",", "; "),
    "quoted.csv": 'time,key,state\n"0,1",W,1\n"0,2",Space,1\n"0,25",W,0\n"0,4",Space,0',
    "tabs.tsv": PRESSES.replace(",", "\t"),
    "ms.csv": "Key,Time (ms),Type\nSpace,400,keyup\n"
    "W,100,keydown\nSpace,200,keydown\nW,250,keyup\n",
    "epoch.csv": "timestamp,key,event\n1700000000,,start\n"
    + PRESSES.partition("\n")[2].replace("0.", "1700000000."),
    "by-number.csv": "frame,key,pressed\n1,W,true\n2,Space,true\n3,W,false\n4,Space,false\n",
    "changes.csv": "t,keys\n0.1,W\n0.2,W+Space\n0.3,Space\n0.4,\n",
    "rows.csv": "frame,keys\n" + "".join(f'{n + 1},"{x}"\n' for n, x in enumerate(HELD)),
    "one-column.csv": "keys\n" + "".join(" ".join(x) + "\n" for x in HELD),
    "flags.csv": "My keys\nw,space\n" + "".join(f"{+('W' in x)},{+('Space' in x)}\n" for x in HELD),
    "pandas.csv": ",W,Space\n"
    + "".join(f"{n},{'W' in x},{'Space' in x}\n" for n, x in enumerate(HELD)),
    "rows.jsonl": "".join(json.dumps({"keys": x}) + "\r\n" for x in HELD) + "\r\n",
    "blanks.jsonl": "".join((json.dumps({"Keys": x}) if x else "") + "\n" for x in HELD),
    "presses.jsonl": '\ufeff{"t": 0.1, "key": "w", "down": true}\n'
    '{"t": 0.2, "key": " ", "down": true}\n\n'
    '{"t": 0.25, "key": "w", "down": false}\n{"t": 0.4, "key": " ", "down": false}',
}


def held(path):
    rows = read_log(path, TIMES, LogOptions()).sample(TIMES, 0.1, KEYS)
    return [[KEYS[key] for key in np.flatnonzero(row)] for row in rows]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_log_says_the_same(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name].encode())
    assert held(tmp_path / name) == HELD


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_say_the_same(tmp_path, encoding):
    (tmp_path / "log.csv").write_bytes(FORMS["titled.csv"].encode(encoding))
    assert held(tmp_path / "log.csv") == HELD


@pytest.mark.parametrize(
    "text, cause",
    [
        ("frame,keys\n0,W\n1,W\n", "2 rows, and its video has 6 frames"),
        ("frame,keys\n0,\n1,\n2,\n9,\n4,\n5,\n", "Line 5 .* frame 9"),
        ("time,key,event\n0,5,W,down\n", "Line 2 .* more cells"),
        ("time_ms;key;event\n1,200;W;down\n", "decimals or thousands"),
        ("time,key,event\nnan,W,down\n", "Line 2 .* not a time"),
        ("time,key,event\n0.1,W,sideways\n", "neither down nor up"),
        ("time,key,event\n1700000000,W,down\n", "another clock"),
        ("time,key\n0.1,W\n", "needs a time or frame, and an event"),
        ("time,W,w\n0,1,0\n", "two columns"),
        ("time,KeyW,W\n0,1,0\n", "two columns for the key W"),
        ("steer,jump\n" + "0.4,0\n" * 6, "Line 2 .*'steer'.* --axes steer"),
        ("time,key,event\n0.1,W,\n", "Line 2 .* no event"),
        ("time,key,event\n0.1,,down\n", "Line 2 .* no key"),
        ("time,key,event\n0.1,W,down\n0.2,é,up\n", "Line 3 .* releases É"),
        ("time,key,event\n30.25,W,down\n30.75,W,up\n", "no key down during its video"),
        ("time,key,event\n0.1,W,down\n0.2,W,up\n9,,start\n", "no key down during its video"),
        ("time,key,event\n2026-01-01T00:00:00.25,W,down\n", "the event 'start'"),
        ("time,key,event\n01/02/2026 10:00,W,down\n", "Line 2 .* not a time"),
        ("time,key,event\n0,,start\n0.1,,start\n", "2 events 'start'"),
        ("time,key,event,player\n0.1,W,down,2\n", "column 'player'.* --ignore player"),
        ("time,time_ms,W\n0.1,100,1\n", "column 'time_ms'"),
        ("time,W,\n0.1,1,1\n0.2,0,1\n", "column 'Unnamed: 2'"),
        ("time,W,A\n0,0,0\n0.1,1,\n0.2,,1\n", "Line 4 .* whether W is still down"),
        ("time,keys,event\n0.1,W,down\n0.2,,up\n", "Line 3 .* --ignore event"),
        ("time,keys\n0.1,left shift\n", "two ways"),
        ("time,keys\n0.1,w+ \n", "space bar"),
        ("time,keys\n0.1,w\n0.2,wa\n0.3,a\n", "'WA' .* several keys"),
        ("time,keys\n0.1,5\n0.2,0\n", "several keys"),
        ('{"keys": [0, 1, 0]}\n' * 6, "Line 1 .* --keys"),
        ('{"fps": 30, "rows": [{"keys": []}]}', "field 'fps'"),
        ("time_ms;keys\n250;W\n1.000;\n", "1.000 may have either decimals or thousands"),
        ("time\n0.1\n0.2\n", "no column of keys"),
        ("time,key,event\n0.1,\x1b[32mW,down\n", "Line 2 .* not the name of a key"),
        ("dear diary\n", "no header"),
        ("", "no header"),
    ],
)
def test_an_unclear_log_is_refused_by_name(tmp_path, text, cause):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(MiraError, match=cause) as error:
        held(tmp_path / "log.csv")
    assert "log.csv" in str(error.value)


def test_any_presses_in_any_dialect_are_read_back(tmp_path):
    rng, names = np.random.default_rng(0), ["A", "FIRE", "Space"]
    for _ in range(25):
        times, keys = np.arange(40) / 20, rng.random((40, 3)) < 0.4
        part, comma = rng.choice([",.", ";.", ";,", "\t,"])
        rows = [["Time", "Key", "Event"]]
        for frame, key in np.argwhere(np.diff(keys, axis=0, prepend=False)):
            when = f"{max(0, times[frame] - rng.uniform(0, 0.04)):.3f}".replace(".", comma)
            rows.append([when, names[key].lower(), "down" if keys[frame, key] else "UP"])
        text = rng.choice(["", "log\n"]) + rng.choice(["\n", "\r\n"]).join(map(part.join, rows))
        (tmp_path / "log.csv").write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig"])))
        assert np.array_equal(
            read_log(tmp_path / "log.csv", times, LogOptions()).sample(times, 0.05, names), keys
        )


def read(tmp_path, text, **options):
    """Each key, and the frames in which it is down."""
    (path := tmp_path / "log.txt").write_text(text)
    log = read_log(path, TIMES, LogOptions(**options))
    rows = log.sample(TIMES, 0.1, names := sorted(log.pressed))
    return {x: np.flatnonzero(row).tolist() for x, row in zip(names, rows.T, strict=True)}


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


EVENTS = "time,key,event\n"
W = {"W": [1, 2]}


@pytest.mark.parametrize(
    "text, options, wanted",
    [
        ("frame,steer\n0,-1\n1,-1\n2,0\n3,0\n4,1\n5,1", {}, {"STEER-": [0, 1], "STEER": [4, 5]}),
        (
            "steer,jump\n-0.7,0\n-0.2,0\n0,1\n0.4,0\n0.5,0\n1,0",
            {"axes": {"Steer": 0.5}},
            {"STEER-": [0], "STEER": [4, 5], "JUMP": [2]},
        ),
        ("time,axis,value\n0.1,lx,1\n0.2,lx,-1\n0.3,lx,0", {}, {"LX": [1], "LX-": [2]}),
        ("time,KeyW,KeyS\n0.1,1,0\n0.3,0,1", {}, W | {"S": [3, 4, 5]}),
        (EVENTS + "0.1,KeyS,keydown\n0.3,KeyS,keyup", {}, {"S": [1, 2]}),
        (EVENTS + "0.1, ,keydown\n0.3, ,keyup", {}, {"Space": [1, 2]}),
        (EVENTS + "0.1,Key.left,press\n0.3,Key.left,release", {}, {"LEFT": [1, 2]}),
        (EVENTS + "0.1,'w',press\n0.3,'\\x17',release", {}, W),
        (EVENTS + "0.1,1,down\n0.3,!,up", {}, {"1": [1, 2]}),
        (EVENTS + "0.12,W,down\n0.18,W,up", {}, {"W": [1]}),
        (EVENTS + "0.1,W,down\n" + EVENTS + "0.3,W,up", {}, W),
        (EVENTS + "0,Enter,up\n0.1,W,down\n0.2,W,down\n0.3,W,up\n0.5,,stop", {}, W),
        (EVENTS + "0.1,W,down\n0.2,,goal\n0.2,Up,down\n0.3,W,up", {"ignore": ("goal", "up")}, W),
        ("time,key,code,type,repeat\n0.1,z,KeyW,keydown,false\n0.3,Z,KeyW,keyup,false", {}, W),
        ("time,keys,event\n0.1,W,down\n0.3,W,up", {}, W),
        ("time,keys,mouse_left\n0.1,W,1\n0.3,None,0", {}, W | {"MOUSE_LEFT": [1, 2]}),
        ("time,keys\n0.1,\"{'w', <Key.up: <9>>}\"\n0.3,set()", {}, W | {"UP": [1, 2]}),
        ("time,keys\n0.1,\"['left shift']\"\n0.3,[]", {}, {"LShiftKey": [1, 2]}),
        ("time,keys\n0.1,w+left shift\n0.3,", {}, W | {"LShiftKey": [1, 2]}),
        ("time,[,]\n0.1,1,0\n0.3,0,1", {}, {"[": [1, 2], "]": [3, 4, 5]}),
        ("time_ms,W\n99.125,1\n299.5,0", {}, W),
        ("t,T,W\n0.1,0,1\n0.3,0,0", {}, W),
        ("time,W,mouse_x,mouse_y\n0.1,1,512,3\n0.3,0,7,3", {"ignore": ("mouse_*",)}, W),
        ("W\n0\n1\n1\n0\n0\n0\n1", {}, W),
        ("W\n0\n1\n1\n0\n0", {}, W),
        ("frame,time,W\n3,0.1,1\n9,0.3,0", {}, W),
        (jsonl({"t": 0.1, "keys": {"W": True, "A": 0}}, {"t": 0.3, "keys": {"W": False}}), {}, W),
        (jsonl({"t": 0.1, "keys": [0, 1]}, {"t": 0.3, "keys": [0, 0]}), {"keys": ("a", "w")}, W),
        (
            jsonl({"t": 0.1, "key": "left", "event": "press"})
            + jsonl({"t": 0.4, "button": "left", "type": "click", "pressed": True}),
            {},
            {"LEFT": [1, 2, 3, 4, 5], "MOUSE_LEFT": [4, 5]},
        ),
        (
            jsonl(*({"keyboard": {"keys": ["key.keyboard.w"] * (n in (1, 2))}} for n in range(6))),
            {},
            W,
        ),
    ],
)
def test_a_recorders_log_gives_the_right_keys(tmp_path, text, options, wanted):
    assert read(tmp_path, text, **options) == wanted


def test_a_workbook_with_dates_says_the_same(tmp_path):
    book, start = openpyxl.Workbook(), datetime(2026, 5, 3, 14)
    rows = [line.split(",") for line in ["0,,start", *PRESSES.split()[1:]]]
    for row in [["Monday"], [], ["Time", "Key", "Event"]]:
        book.active.append(row)
    for time, key, event in rows:
        book.active.append([start + timedelta(seconds=float(time)), key, event])
    book.save(tmp_path / "log.xlsx")
    assert held(tmp_path / "log.xlsx") == HELD
    book.create_sheet("Notes").append(["time", "W"])
    book.save(tmp_path / "log.xlsx")
    with pytest.raises(MiraError, match="sheets .*Notes"):
        held(tmp_path / "log.xlsx")
    (tmp_path / "log.xlsx").write_text(PRESSES)
    with pytest.raises(MiraError, match="log.xlsx cannot be read as an Excel"):
        held(tmp_path / "log.xlsx")


def test_an_empty_file_is_not_taken_for_a_player_who_pressed_nothing(tmp_path):
    (tmp_path / "log.json").write_text("\n")
    with pytest.raises(MiraError, match="log.json is empty"):
        held(tmp_path / "log.json")
    (tmp_path / "log.json").write_text("[]")
    assert held(tmp_path / "log.json") == [[]] * len(TIMES)


def test_any_junk_in_a_log_is_read_or_refused(tmp_path):
    rng, junk = np.random.default_rng(0), [*'[]{}",;:\n\0-+ ', "null", "1e999", "[[1]]", "start"]
    for name, text in FORMS.items():
        for place in rng.integers(len(text), size=8):
            (tmp_path / name).write_text(text[:place] + str(rng.choice(junk)) + text[place + 1 :])
            try:
                assert len(held(tmp_path / name)) == len(TIMES)
            except MiraError as error:
                assert name in str(error)


@pytest.mark.parametrize(
    "name, spellings",
    [
        ("W", "w, KeyW, 'w', K_w, pygame.K_w, key.keyboard.w"),
        ("Space", "space, Key.space, K_SPACE, Spacebar, key.keyboard.space"),
        ("LShiftKey", "Shift, ShiftLeft, Key.shift, K_LSHIFT, left shift, key.keyboard.left.shift"),
        ("LControlKey", "Control, ControlLeft, Key.ctrl_l, K_LCTRL, key.keyboard.left.control"),
        ("LEFT", "ArrowLeft, Key.left, K_LEFT, left, key.keyboard.left"),
        ("MOUSE_LEFT", "Button.left, key.mouse.left, mouse left"),
        ("1", "Digit1, !, K_1, key.keyboard.1"),
        ("FIRE", "fire, Fire"),
    ],
)
def test_a_key_has_one_name_in_logs_scripts_and_the_player(name, spellings):
    for spelling in spellings.split(", "):
        assert key_name(spelling) == name
        assert key_row([spelling], ("USE", name)).tolist() == [False, True]


def test_no_spelling_belongs_to_two_keys():
    assert all(key_name(x) == name for name, row in _TABLE.items() for x in (name, *row) if x)


def test_the_player_puts_keys_in_their_places_unless_it_needs_those():
    names = "KEY.LEFT", "[", "LShiftKey", "W", "ESCAPE", "1", "LControlKey"
    wanted = ["ArrowLeft", "BracketLeft", "ShiftLeft ShiftRight", "KeyW", "KeyA", "KeyS", "KeyD"]
    assert [" ".join(key["codes"]) for key in bindings(names)] == wanted
    shifts = bindings(("LShiftKey", "RShiftKey"))
    assert [key["codes"] for key in shifts] == [["ShiftLeft"], ["ShiftRight"]]
