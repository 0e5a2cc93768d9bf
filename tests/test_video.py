import base64
import shutil
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

from miralib.data import checks
from miralib.data.decoding import fit
from miralib.data.video import read_video, tile, write_video
from miralib.errors import MiraError

COLOURS = np.array([[220, 40, 40], [40, 200, 60], [40, 70, 230], [240, 220, 50]], np.uint8)


def numbered(count):
    """Frames that show their number as eight black or white bars."""
    bits = (np.arange(count)[:, None] >> np.arange(8) & 1).astype(np.uint8) * 255
    return np.tile(bits.repeat(8, 1)[:, None, :, None], (1, 32, 1, 3))


def numbers(frames):
    return ((frames[:, 16, 4::8, 0] > 127) << np.arange(8)).sum(1).tolist()


def quarters(height=32, width=64):
    return COLOURS.reshape(2, 2, 3).repeat(height // 2, 0).repeat(width // 2, 1)


def corners(image):
    return image[[2, 2, -3, -3], [2, -3, 2, -3]].astype(int)


def camera(path, frames, rate=30, codec="libx264", times=None, pix_fmt="yuv420p", **tags):
    """A video as other software writes it, B-frames included. `times` are in milliseconds."""
    with av.open(str(path), "w") as container:
        container.metadata["title"] = "cafe"
        stream = container.add_stream(codec, rate)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt, stream.gop_size = pix_fmt, 12
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for number, image in enumerate(frames):
            frame = image_frame(image, pix_fmt)
            frame.pts = number if times is None else int(times[number])
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def image_frame(image, pix_fmt):
    planar = pix_fmt == "yuv444p"  # the image already holds Y, U and V
    pixels = np.ascontiguousarray(image.transpose(2, 0, 1) if planar else image)
    return av.VideoFrame.from_ndarray(pixels, format=pix_fmt if planar else "rgb24")


UNEVEN = np.cumsum([0, *np.random.default_rng(0).choice([10, 33, 34, 170], 59)])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"rate": Fraction(30000, 1001)}),
        ("a.mp4", {"times": UNEVEN}),
        ("a.mkv", {"times": UNEVEN + 5000}),
        ("a.mov", {"pix_fmt": "yuv420p10le"}),
        ("a.webm", {"codec": "libvpx-vp9"}),
        ("a.avi", {"codec": "mpeg4"}),
        ("a.ts", {}),
    ],
)
def test_numbered_frames_come_back_exactly(tmp_path, name, settings):
    path = camera(tmp_path / name, numbered(60), **settings)
    assert numbers(read_video(path)) == list(range(60))
    for start in (1, 11, 12, 13, 37, 57):
        assert numbers(read_video(path, start, 3)) == [start, start + 1, start + 2]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.h264"])
@pytest.mark.parametrize("rate", [10, 20, 30, 60])
def test_other_rates_are_resampled(tmp_path, name, rate):
    path = camera(tmp_path / name, numbered(rate), rate)
    expected = [k * rate // 20 for k in range(20)]
    assert numbers(read_video(path, fps=20)) == expected
    assert numbers(read_video(path, 7, 5, fps=20)) == expected[7:12]


def test_a_variable_rate_gives_the_frame_on_the_screen(tmp_path):
    times = np.array([0, 20, 40, 130, 140, 400, 430])
    path = camera(tmp_path / "a.mkv", numbered(7), times=times + 2000)
    assert numbers(read_video(path, 0, 9, fps=20)) == [0, 2, 2, 4, 4, 4, 4, 4, 5]


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((0, 1, -1, 0), lambda x: np.rot90(x, -1)),  # a phone held upright
        ((-1, 0, 0, -1), lambda x: np.rot90(x, 2)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, 1), np.fliplr),
    ],
)
def test_a_phone_video_is_upright(tmp_path, matrix, shown):
    path = camera(tmp_path / "a.mp4", [quarters()] * 3)
    data = bytearray(path.read_bytes())
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(data)
    image, expected = read_video(path)[-1], shown(quarters())
    assert image.shape == expected.shape
    assert np.abs(corners(image) - corners(expected)).max() < 8


@pytest.mark.parametrize("full_range", [False, True])
def test_colours_follow_the_files_matrix_and_range(tmp_path, full_range):
    rgb = quarters() / 255
    y = rgb @ [0.2126, 0.7152, 0.0722]  # BT.709
    yuv = np.stack([y, (rgb[..., 2] - y) / 1.8556, (rgb[..., 0] - y) / 1.5748], -1)
    yuv = yuv * 255 + [0, 128, 128] if full_range else yuv * [219, 224, 224] + [16, 128, 128]
    frames = [yuv.round().astype(np.uint8)]
    tags = {"colorspace": 1, "color_range": 1 + full_range}
    path = camera(tmp_path / "a.mp4", frames, pix_fmt="yuv444p", **tags)
    assert np.abs(corners(read_video(path)[0]) - COLOURS).max() < 5


@pytest.mark.parametrize(("shape", "aspect"), [((96, 32), 1), ((32, 160), 1), ((32, 64), 2)])
def test_other_shapes_are_cropped_to_the_centre(tmp_path, shape, aspect):
    y, x = np.indices(shape) + 0.5
    square = np.maximum(abs(y - shape[0] / 2), abs(x - shape[1] / 2) * aspect) < 8
    image = np.repeat(square[..., None], 3, -1).astype(np.uint8) * 255
    path = camera(tmp_path / "a.mp4", [image], sample_aspect_ratio=Fraction(aspect))
    white = read_video(path, size=(16, 16))[0, ..., 0] > 127
    assert np.array_equal(white, np.pad(np.ones((8, 8), bool), 4))


def test_wide_pixels_are_read_in_the_shape_that_is_shown(tmp_path):
    path = camera(tmp_path / "a.mp4", [quarters()], sample_aspect_ratio=Fraction(2))
    assert read_video(path).shape == (1, 32, 128, 3)


def as_yuv(rgb, red, blue):
    """Limited-range Y, U and V of colours from 0 to 1, by a matrix's weights for red and blue."""
    y = rgb @ [red, 1 - red - blue, blue]
    u, v = (rgb[..., 2] - y) / (1 - blue), (rgb[..., 0] - y) / (1 - red)
    return np.stack([16 + 219 * y, 128 + 112 * u, 128 + 112 * v], -1).round().astype(np.uint8)


@pytest.mark.parametrize("height, matrix", [(720, (0.2126, 0.0722)), (480, (0.299, 0.114))])
def test_untagged_colours_are_read_as_players_show_them(tmp_path, height, matrix):
    image = as_yuv(quarters(height) / 255, *matrix)
    path = camera(tmp_path / "a.mp4", [image], pix_fmt="yuv444p")
    assert np.abs(corners(read_video(path)[0]) - COLOURS).max() < 5


def test_hdr_is_tone_mapped(tmp_path):
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    light = ((quarters() / 255) ** 2.4 @ np.transpose(to_bt2020) * 203 / 10_000) ** 0.1593
    pq = ((0.8359 + 18.8516 * light) / (1 + 18.6875 * light)) ** 78.8438
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": 16}
    path = camera(tmp_path / "a.mp4", [as_yuv(pq, 0.2627, 0.0593)], pix_fmt="yuv444p", **tags)
    assert np.abs(corners(read_video(path)[0]) - COLOURS).max() < 40  # unmapped, red is 90 off


def test_a_title_that_is_not_utf8_does_no_harm(tmp_path):
    path = camera(tmp_path / "a.avi", numbered(3), codec="mpeg4")
    path.write_bytes(path.read_bytes().replace(b"cafe", "café".encode("latin-1")))
    assert numbers(read_video(path)) == [0, 1, 2]


def test_a_resized_mask_holds_only_its_own_labels():
    mask = np.random.default_rng(0).choice(np.array([0, 6], np.uint8), (30, 50))
    assert set(fit(mask, (16, 28)).flat) == {0, 6}


def test_tile_goes_in_reading_order():
    views = np.broadcast_to(COLOURS[:, None, None, None], (4, 5, 16, 32, 3))
    assert np.array_equal(tile(views), [quarters()] * 5)
    assert np.array_equal(tile(views[:, 0]), quarters())
    assert not tile(views[:2])[:, 16:].any()
    with pytest.raises(MiraError, match="1 to 4 views"):
        tile(quarters())


def test_an_export_keeps_frames_colours_and_rate(tmp_path):
    path = write_video(tmp_path / "new" / "a.mp4", iter(numbered(30)), fps=29.97)
    assert numbers(read_video(path)) == list(range(30))
    with av.open(str(path)) as container:
        assert float(container.streams.video[0].average_rate) == pytest.approx(29.97, abs=1e-3)
    image = read_video(write_video(path, [quarters()], zoom=3))[0]
    assert image.shape == (96, 192, 3)
    assert np.abs(corners(image) - COLOURS).max() < 6


def test_odd_sizes_are_padded_for_browsers(tmp_path):
    path = write_video(tmp_path / "a.mp4", [quarters(80, 106)[:79, :105]] * 3)
    with av.open(str(path)) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.height, codec.width) == (
            "h264",
            "yuv420p",
            80,
            106,
        )
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


@pytest.mark.browser
def test_an_odd_sized_export_plays_in_a_browser(tmp_path):
    from playwright.sync_api import sync_playwright

    path = write_video(tmp_path / "a.mp4", [quarters(80, 106)[:79, :105]] * 4)
    play = """async source => {
        const video = Object.assign(document.createElement("video"), {src: source, muted: true});
        await new Promise((ended, failed) => { video.onended = ended; video.play().catch(failed) });
        const canvas = new OffscreenCanvas(106, 80).getContext("2d");
        canvas.drawImage(video, 0, 0);
        return [...canvas.getImageData(0, 0, 106, 80).data];
    }"""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        source = "data:video/mp4;base64," + base64.b64encode(path.read_bytes()).decode()
        shown = np.reshape(browser.new_page().evaluate(play, source), (80, 106, 4))[..., :3]
    assert np.abs(corners(shown) - COLOURS).max() < 8


def test_a_gif_loops_with_exact_colours(tmp_path):
    frames = [np.roll(quarters()[:31, :63], 5 * t, 1) // (t + 1) for t in range(4)]
    path = write_video(tmp_path / "a.GIF", iter(frames))
    with Image.open(path) as gif:
        assert (gif.info["loop"], gif.info["duration"]) == (0, 50)
        assert np.array_equal(
            [np.array(f.convert("RGB")) for f in ImageSequence.Iterator(gif)], frames
        )
    assert np.array_equal(read_video(path), frames)


@pytest.mark.parametrize("name", ["a.mp4", "a.gif"])
def test_a_failed_export_keeps_the_old_file(tmp_path, name):
    def interrupted():
        yield from numbered(50)
        raise KeyboardInterrupt

    path = write_video(tmp_path / name, numbered(2))
    with pytest.raises(KeyboardInterrupt):
        write_video(path, interrupted())
    assert list(tmp_path.iterdir()) == [path]
    assert numbers(read_video(path)) == [0, 1]


def test_a_name_is_only_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert numbers(read_video(write_video(Path("take:1 é 100%d.mp4"), numbered(2)))) == [0, 1]


@pytest.mark.parametrize(
    ("name", "frames", "options", "message"),
    [
        ("a.avi", numbered(1), {}, "ends in .mp4 or .gif"),
        ("a.mp4", [], {}, "no frames"),
        ("a.gif", [], {}, "no frames"),
        ("a.mp4", numbered(1) / 255, {}, "float64"),
        ("a.mp4", numbered(2)[None], {}, "not uint8 .H, W, 3."),
        ("a.mp4", [quarters(), quarters(8, 8)], {}, "frame 1 has shape"),
        ("a.mp4", numbered(1), {"fps": float("nan")}, "fps"),
        ("a.gif", numbered(1), {"fps": 60}, "to 50"),
        ("a.mp4", numbered(1), {"zoom": 1.5}, "zoom"),
        ("a.mp4", numbered(1), {"zoom": 10**6}, "limit"),
    ],
)
def test_bad_exports_are_refused(tmp_path, name, frames, options, message):
    with pytest.raises(MiraError, match=message):
        write_video(tmp_path / name, frames, **options)
    assert not list(tmp_path.iterdir())


def test_bad_reads_name_their_cause(tmp_path, monkeypatch):
    path = camera(tmp_path / "a.mp4", numbered(10))
    (tmp_path / "cut.mp4").write_bytes(path.read_bytes()[:900])
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "words.srt").write_text("1\n00:00:00,000 --> 00:00:01,000\nGoal\n")
    for arguments, message in [
        ((tmp_path / "absent.mp4",), "no video file"),
        ((tmp_path,), "no video file"),
        ((tmp_path / "cut.mp4",), "cannot be read as a video"),
        ((tmp_path / "empty.mp4",), "cannot be read as a video"),
        ((tmp_path / "words.srt",), "no video stream"),
        ((path, 10), "no frame 10"),
        ((path, 8, 3), "it has 10 frames"),
        ((path, -1), "start"),
        ((path, 0, 0), "frames"),
        ((path, 0, 1, 64), "height, width"),
        ((path, 0, 1, None, 0), "fps"),
    ]:
        with pytest.raises(MiraError, match=message):
            read_video(*arguments)
    monkeypatch.setattr(checks, "MAX_BYTES", numbered(5).nbytes)
    assert len(read_video(path, frames=5)) == 5
    with pytest.raises(MiraError, match="fewer frames or a smaller size"):
        read_video(path)
