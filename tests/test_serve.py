"""`miralib serve`, on loopback, with real WebSockets and real browser pages."""

import asyncio
import json
import re
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from test_play import PATIENCE, FakeModel, FakeTable
from tornado.httpclient import AsyncHTTPClient, HTTPClientError, HTTPRequest
from tornado.websocket import websocket_connect

from miralib import MiraError
from miralib.keys import JUMP, A, D, W
from miralib.play import room, server


class Client:
    @classmethod
    async def join(cls, link, **headers):
        self, address = cls(), link.replace("http", "ws").replace("/?", "/ws?")
        self.socket = await websocket_connect(HTTPRequest(address, headers=headers))
        return self

    async def say(self, kind, **more):
        await self.socket.write_message(json.dumps({"type": kind} | more))

    async def until(self, wanted):
        """The first message that is `wanted`, or None when the server hangs up."""
        while data := await self.socket.read_message():
            message = json.loads(data.partition(b"\n")[0])
            if message["type"] == "frame":
                await self.say("ack", number=message["number"])
            if wanted(message):
                return message

    async def watch(self, frames):
        first = await self.until(lambda m: "index" in m)
        return await self.until(lambda m: m.get("index", 0) >= first["index"] + frames)


def served(test=None, **options):
    async def main():
        model = FakeModel()
        model.fps = 100
        async with server.serving(model, port=0, **options) as links:
            model.teacher = links.teacher
            await asyncio.wait_for(test(model, links.guest), PATIENCE)

    asyncio.run(main())


def test_it_needs_the_token_and_its_own_origin():
    async def test(model, link):
        assert link.startswith("http://127.0.0.1:")
        page = await AsyncHTTPClient().fetch(link)
        assert (
            b"guest.js" in page.body
            and "default-src 'self'" in page.headers["Content-Security-Policy"]
        )
        for wrong in link[:-1], link.partition("?")[0], link + "%ff":
            assert (await AsyncHTTPClient().fetch(wrong, raise_error=False)).code == 403
        other = link.replace("/?", "/server.py?")
        assert (await AsyncHTTPClient().fetch(other, raise_error=False)).code == 404
        for attempt in Client.join(link[:-1]), Client.join(link, Origin="http://localhost:1"):
            with pytest.raises(HTTPClientError, match="403"):
                await attempt
        await (await Client.join(link, Origin=link.partition("/?")[0])).watch(2)
        with pytest.raises(MiraError, match="Cannot listen"):
            async with server.serving(model, port=int(link.split(":")[2].partition("/")[0])):
                pass

    served(test)


def test_a_car_has_one_driver_and_the_model_takes_the_rest(monkeypatch):
    async def test(model, link):
        one, two = await Client.join(link), await Client.join(link)
        await one.say("car", car=2)
        await one.say("keys", down=["W"])
        await one.until(lambda m: m.get("keys") == ["W"])
        assert model.absent[-1] == [0, 1, 3] and model.keys[-1][2, :, W].all()
        for kind, more, fault in ("car", {"car": 2}, "Somebody"), ("reset", {}, "Only the teacher"):
            await two.say(kind, **more)
            assert (await two.until(lambda m, fault=fault: fault in m.get("error", "")))[
                "taken"
            ] == [2]
        monkeypatch.setattr(room, "SILENCE", 0)
        await two.watch(room.WINDOW + 8)
        assert model.absent[-1] == [0, 1, 2, 3]
        one.socket.close()
        await two.until(lambda m: m.get("taken") == [])
        await two.say("car", car=2)
        await two.until(lambda m: m.get("car") == 2)

    served(test)


def test_a_seat_is_kept_for_a_while_for_one_who_reloads_or_pauses(monkeypatch):
    async def test(model, link):
        one, other = await Client.join(f"{link}&guest=a"), await Client.join(f"{link}&guest=b")
        await one.say("car", car=1)
        await other.until(lambda m: m.get("notice") == "1 playing, 1 watching.")
        one.socket.close()
        assert (await other.until(lambda m: m.get("players") == []))["taken"] == [1]
        await other.say("car", car=1)
        await other.until(lambda m: "Somebody" in m.get("error", ""))
        back = await Client.join(f"{link}&guest=a")
        assert (await back.until(bool))["car"] == 1
        await other.until(lambda m: m.get("players") == [1])
        await back.say("pause")
        paused = await other.until(lambda m: m.get("notice") == "0 playing, 2 watching.")
        assert paused["taken"] == [1]
        monkeypatch.setattr(room, "HOLD", 0)
        assert (await back.until(lambda m: m.get("taken") == []))["car"] is None

    served(test)


def test_the_teacher_alone_restarts_frees_seats_and_sets_the_length():
    async def test(model, link):
        guest, teacher = await Client.join(link), await Client.join(model.teacher)
        assert not (await guest.until(bool))["teacher"] and (await teacher.until(bool))["teacher"]
        await guest.say("car", car=0)
        for kind in "reset", "free", "length":
            await guest.say(kind, minutes=1)
            state = await guest.until(lambda m: m.get("error"))
            assert (state["taken"], state["minutes"], len(model.starts)) == ([0], None, 1)
        await teacher.say("reset")
        await guest.until(lambda m: "restarted the match" in m.get("notice", ""))
        await guest.until(lambda m: m.get("index") == 1 or len(model.starts) == 2)
        await teacher.say("free")
        assert (await guest.until(lambda m: "freed" in m.get("notice", "")))["car"] is None
        for bad in 0, "1", [1], 1e99:
            await teacher.say("length", minutes=bad)
            await teacher.until(lambda m: "minutes" in m.get("error", ""))
        await teacher.say("length", minutes=0.001)  # six frames
        await guest.until(lambda m: len(model.starts) > 3)
        assert len(model.keys) <= 3

    served(test, guests=1)


def test_a_mistake_is_shown_only_for_a_while(monkeypatch):
    async def test(model, link):
        guest = await Client.join(link)
        await guest.say("fly")
        await guest.until(lambda m: m.get("error"))
        await guest.until(lambda m: m.get("error") == "")

    monkeypatch.setattr(room, "NEWS", 0.5)
    served(test)


def test_no_bad_guest_stalls_the_others():
    async def test(model, link):
        good, silent = await Client.join(link), await Client.join(link)
        for data, code in ("{", 1007), (b"\xff", 1007), ("[" * 2000, 1007), (" " * 3000, 1009):
            bad = await Client.join(link)
            await bad.socket.write_message(data, binary=isinstance(data, bytes))
            while await bad.socket.read_message():
                pass
            assert bad.socket.close_code == code
        odd = await Client.join(link)
        for message in (
            7,
            {"type": "car", "car": [0]},
            {"type": "keys", "down": [{}]},
            {"type": "save"},
        ):
            await odd.socket.write_message(json.dumps(message))
            await odd.until(lambda m: m.get("error"))
        for _ in range(2 * server.BURST):
            odd.socket.write_message('{"type": "ack", "number": 0}')
        while await odd.socket.read_message():
            pass
        assert odd.socket.close_reason == "Too many messages."
        await good.watch(3 * room.WINDOW)
        await silent.say("pause")
        numbers = []
        while (message := json.loads((await silent.socket.read_message()).partition(b"\n")[0])).get(
            "playing", True
        ):
            numbers += [message["number"]] if "number" in message else []
        assert numbers == list(range(1, room.WINDOW + 1))

    served(test)


def test_a_full_room_says_so_and_a_failed_step_is_survived():
    async def test(model, link):
        first, late = await Client.join(link), await Client.join(link)
        assert await late.until(bool) is None and late.socket.close_reason == "The room is full."
        model.before_step = lambda: 1 / 0
        assert "Traceback" not in (await first.until(lambda m: m.get("error")))["error"]
        model.before_step = lambda: None
        await first.say("play")
        await first.watch(4)

    served(test, guests=1)


@contextmanager
def in_thread(model):
    loop = asyncio.new_event_loop()
    thread, context = threading.Thread(target=loop.run_forever), server.serving(model, port=0)
    thread.start()
    try:
        yield asyncio.run_coroutine_threadsafe(context.__aenter__(), loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(context.__aexit__(None, None, None), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


@pytest.mark.browser
def test_four_pages_drive_a_car_each_and_a_fifth_watches():
    from browser import chromium
    from playwright.sync_api import expect

    model, errors = FakeModel(), []
    seats = {
        "Blue": ("KeyW", W),
        "Cyan": ("KeyA", A),
        "Orange": ("KeyD", D),
        "Pink": ("Space", JUMP),
    }
    with in_thread(model) as (link, teacher), chromium() as browser:
        *drivers, watcher = pages = [browser.new_page() for _ in range(5)]
        for page in pages:
            page.on("pageerror", errors.append)
            page.goto(teacher if page is watcher else link)
        expect(drivers[0].locator("header")).to_contain_text("Pick a seat")
        expect(drivers[0]).to_have_title("MIRA: Car soccer")
        for page, (car, (code, _)) in zip(drivers, seats.items(), strict=True):
            page.get_by_role("button", name=car).click()
            page.keyboard.down(code)
            expect(page.locator(".mira-applied")).to_have_count(1)
        expect(watcher.get_by_role("status")).to_have_text("4 playing, 1 watching.")
        expect(watcher.get_by_role("button", name="Pink")).to_be_disabled()
        held = np.eye(9, dtype=bool)[[key for _, key in seats.values()]]
        assert any(np.array_equal(keys[:, 0], held) for keys in model.keys[-20:])
        drivers[3].reload()
        expect(drivers[3].locator(".mira-driven:visible")).to_contain_text("Pink")
        expect(drivers[3].get_by_role("button", name="Reset")).to_be_hidden()
        watcher.get_by_role("button", name="Free all seats").click()
        expect(watcher.get_by_role("button", name="Pink")).to_be_enabled()
    assert not errors


@pytest.mark.browser
def test_a_phone_plays_the_table_with_two_fingers_and_a_gamepad():
    from browser import chromium
    from playwright.sync_api import expect

    with in_thread(FakeTable()) as (link, _), chromium() as browser:
        screen = {"width": 375, "height": 740}
        page = browser.new_page(viewport=screen, has_touch=True, is_mobile=True)
        page.goto(link)
        page.get_by_role("button", name="Away 3").tap()
        expect(page.locator(".mira-driven:visible")).to_contain_text("Away 3")
        titles = page.evaluate("[...document.querySelectorAll('[title]')].map((x) => x.title)")
        words = " ".join([page.text_content("body"), *titles])
        assert not re.search(r"\bcars?\b|boost|ball|driv", words, re.IGNORECASE)
        applied, touches = page.locator(".mira-applied span"), page.context.new_cdp_session(page)

        def touch(kind, *keys):
            boxes = [page.locator(f"[data-key={key}]").bounding_box() for key in keys]
            assert all(box["y"] + box["height"] < screen["height"] for box in boxes)
            points = [{"x": b["x"] + 20, "y": b["y"] + 20, "id": n} for n, b in enumerate(boxes)]
            touches.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

        touch("touchStart", "W", "Space")
        expect(applied).to_have_text(["up", "blow"])
        touch("touchMove", "D", "Space")
        expect(applied).to_have_text(["right", "blow"])
        touch("touchEnd")
        expect(applied).to_have_count(0)
        pad = {"axes": [-0.9, 0.1], "buttons": [{"pressed": False}, {"pressed": True}]}
        page.evaluate("(pad) => { navigator.getGamepads = () => [null, pad]; }", pad)
        expect(applied).to_have_text(["left", "sprint"])
        page.evaluate("() => { navigator.getGamepads = () => []; }")
        expect(applied).to_have_count(0)
