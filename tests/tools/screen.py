#!/usr/bin/env python3
"""Drive a program in a pseudo-terminal, and draw its screen as a picture.

    screen.py LORADECK EXPERIMENT OUT.png [train|mixer|graph|targets|data|runs|config|chat|results]

As a script, it takes the manual's picture of a view from an experiment that has a finished run, or for `runs` two.
Needs pyte, Pillow and the DejaVu fonts.
"""

import fcntl
import os
import pty
import select
import struct
import sys
import termios
import time
from collections.abc import Callable

import pyte
from PIL import Image, ImageDraw, ImageFont

CELL = (10, 20)
PAPER, INK = "#14171f", "#d5dae3"
NAMES = "black red green brown blue magenta cyan white".split()
COLOURS = "#14171f #ff7b86 #86d993 #f0c36a #6cb8ff #e097f2 #62d6e0 #d5dae3".split()
PALETTE = dict(zip(NAMES, COLOURS, strict=True))
# How pyte spells the first sixteen of the 256 colours.
PALETTE |= dict(zip(pyte.graphics.FG_BG_256[:16], [*COLOURS, "#555e72", *COLOURS[1:]], strict=True))
LINES = {"─": "lr", "━": "LR", "┃": "UD",
         "│": "ud", "├": "udr", "└": "ur", "┼": "udlr", "╭": "dr", "╮": "dl", "╰": "ur", "╯": "ul"}


class Screen(pyte.Screen):
    """pyte has no faint text, so it is kept as strikethrough, which the workbench never uses."""

    def select_graphic_rendition(self, *codes: int, **_: bool) -> None:
        super().select_graphic_rendition(*{(2,): (9,), (22,): (22, 29)}.get(codes, codes))

    @property
    def display(self) -> list[str]:
        """pyte's own fails where half of a wide character has been drawn over."""
        return ["".join(self.buffer[row][column].data for column in range(self.columns)) for row in range(self.lines)]


class Terminal:
    def __init__(self, command: list[str], columns: int = 120, rows: int = 32, folder: str = ".") -> None:
        self.screen = Screen(columns, rows)
        self.stream = pyte.ByteStream(self.screen)
        self.received = 0
        self.started = self.last_output = time.monotonic()
        self.pid, self.line = pty.fork()
        if self.pid == 0:
            fcntl.ioctl(0, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
            os.chdir(folder)
            os.execvpe(command[0], command, os.environ | {"TERM": "xterm-256color", "COLORTERM": "truecolor"})

    def press(self, keys: str) -> None:
        os.write(self.line, keys.encode())

    def read(self, seconds: float) -> bool:
        """Takes in one piece of output, if any comes in time."""
        if not select.select([self.line], [], [], max(seconds, 0))[0]:
            return False
        self.last_output = time.monotonic()
        data = os.read(self.line, 1 << 16)
        self.received += len(data)
        self.stream.feed(data)
        return True

    def idle(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.read(end - time.monotonic())

    def text(self) -> str:
        return "\n".join(self.screen.display)

    def wait(self, wanted: str | Callable[[str], object], seconds: float = 120) -> float:
        """Gives the time at which the output that fulfilled it arrived."""
        end = time.monotonic() + seconds
        while not (wanted in self.text() if isinstance(wanted, str) else wanted(self.text())):
            if not self.read(end - time.monotonic()):
                raise TimeoutError(f"waited for {wanted}, and the screen is\n{self.text()}")
        return self.last_output

    def picture(self) -> Image.Image:
        fonts = [ImageFont.truetype(f"DejaVuSansMono{weight}.ttf", 16) for weight in ("", "-Bold")]
        width, height = CELL
        image = Image.new("RGB", (self.screen.columns * width, self.screen.lines * height), PAPER)
        pen = ImageDraw.Draw(image)
        for row in range(self.screen.lines):
            for column in range(self.screen.columns):
                cell, x, y = self.screen.buffer[row][column], column * width, row * height
                ink, paper = colour(cell.fg, INK), colour(cell.bg, PAPER)
                ink = "#8791a5" if cell.strikethrough and cell.fg == "default" else ink
                ink, paper = (paper, ink) if cell.reverse else (ink, paper)
                pen.rectangle([x, y, x + width, y + height], paper)
                if not draw_shape(pen, cell.data, x, y, ink):
                    pen.text((x, y), cell.data, ink, fonts[cell.bold])
                if cell.underscore:
                    pen.line([x, y + height - 2, x + width, y + height - 2], ink)
        return image


def colour(name: str, default: str) -> str:
    return default if name == "default" else PALETTE.get(name.removeprefix("bright"), f"#{name}")


def draw_shape(pen: ImageDraw.ImageDraw, sign: str, x: int, y: int, ink: str) -> bool:
    """Lines and braille are drawn to fill their cells, as terminals draw them."""
    width, height = CELL
    middle = (x + width // 2, y + height // 2)
    ends = {"l": (x, middle[1]), "r": (x + width, middle[1]), "u": (middle[0], y), "d": (middle[0], y + height)}
    for arm in LINES.get(sign, ""):
        pen.line([middle, ends[arm.lower()]], ink, 3 if arm.isupper() else 1)
    is_braille = "\u2800" <= sign <= "\u28ff"
    for bit, (across, down) in enumerate([(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3)]):
        if is_braille and ord(sign) >> bit & 1:
            pen.ellipse([x + 1 + 5 * across, y + 1 + 5 * down, x + 3 + 5 * across, y + 3 + 5 * down], ink)
    return is_braille or sign in LINES


def show_mixer(terminal: Terminal) -> None:
    terminal.press("2")
    terminal.wait("by projection")
    terminal.press("hhhh" + "j" * 5 + "HH" + "g")
    terminal.idle(12)
    terminal.wait(lambda text: "… →" not in text and "→ …" not in text)


def show_train(terminal: Terminal) -> None:
    terminal.wait("best checkpoint")
    terminal.idle(2)


def show_data(terminal: Terminal) -> None:
    terminal.press("5")
    terminal.wait("Tokens per row")
    terminal.idle(1)


def show_graph(terminal: Terminal) -> None:
    terminal.press("3")
    terminal.wait("q_proj")
    terminal.press("j" * 6)
    terminal.idle(3)


def show_targets(terminal: Terminal) -> None:
    terminal.press("4")
    terminal.wait("┼")
    terminal.press("jjjjH")
    terminal.idle(6)


def show_runs(terminal: Terminal) -> None:
    terminal.press("6")
    terminal.wait("train loss")
    terminal.press(" j")
    terminal.idle(3)


def show_config(terminal: Terminal) -> None:
    terminal.press("7/rate\r")
    terminal.wait("learning_rate")
    terminal.idle(3)


def show_chat(terminal: Terminal) -> None:
    terminal.press("8")
    terminal.wait("Write a message")
    terminal.idle(3)
    terminal.press("bium can you uh send the the report on friday\r")
    terminal.idle(15)


def show_results(terminal: Terminal) -> None:
    terminal.press("9")
    terminal.wait("so far")
    terminal.wait(lambda text: "so far" not in text)
    terminal.press("s")
    terminal.idle(2)


def main() -> None:
    views = {name.removeprefix("show_"): show for name, show in globals().items() if name.startswith("show_")}
    arguments = [*sys.argv[1:], "mixer"][:4]
    if len(sys.argv) not in (4, 5) or arguments[3] not in views:
        sys.exit(__doc__)
    binary, experiment, out, view = arguments
    terminal = Terminal([binary, experiment, "--theme", "dark"], 112, 27)
    terminal.wait("1 Train")
    views[view](terminal)
    terminal.picture().quantize(128).save(out, optimize=True)
    terminal.press("q")


if __name__ == "__main__":
    main()
