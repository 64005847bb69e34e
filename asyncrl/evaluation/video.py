"""Where rendered frames go: a video file or a window. Small frames are enlarged, keeping their pixels sharp."""

import os
import subprocess
import tempfile
import time
from fractions import Fraction
from pathlib import Path
from typing import Protocol

import imageio_ffmpeg
import numpy as np

from asyncrl.core.errors import RunError, SettingsError

_MIN_HEIGHT = 400
_GIF_MAX_FPS = 20


class WindowClosed(Exception):
    """The user closed the window."""


class Screen(Protocol):
    def show(self, frame: np.ndarray, fps: float) -> None: ...

    def close(self) -> None: ...


def _zoom(frame: np.ndarray) -> int:
    return -(-_MIN_HEIGHT // frame.shape[0]) if max(frame.shape[:2]) < _MIN_HEIGHT else 1


class Video:
    """Encodes frames with ffmpeg. An existing file is replaced only by a complete, non-empty video."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self._gif = self.path.suffix.lower() == ".gif"
        if not self._gif and self.path.suffix.lower() != ".mp4":
            raise SettingsError(f"--video={path} must end in .mp4 or .gif.")
        self._partial = self.path.with_name(f".{self.path.name}.partial")
        try:
            if self.path.is_dir():
                raise IsADirectoryError(0, "it is a folder")
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._partial.touch()
        except OSError as error:
            raise SettingsError(f"Cannot write --video={path}: {error.strerror}. Choose another path.") from None
        self._encoder: subprocess.Popen[bytes] | None = None

    def show(self, frame: np.ndarray, fps: float) -> None:
        try:
            self._encoder = self._encoder or self._start(frame, fps)
            assert self._encoder.stdin
            self._encoder.stdin.write(frame.tobytes())
        except OSError as error:
            cause = self._finish() or error
            self._partial.unlink(missing_ok=True)
            raise RunError(f"Writing {self.path} failed: {cause}") from None

    def close(self) -> None:
        try:
            if self._encoder:
                if cause := self._finish():
                    raise RunError(f"Writing {self.path} failed: {cause}")
                self._partial.replace(self.path)
        finally:
            self._partial.unlink(missing_ok=True)

    def _finish(self) -> str | None:
        """Wait for ffmpeg. Returns the cause if it failed, or else None."""
        encoder, self._encoder = self._encoder, None
        if encoder is None:
            return None
        with self._errors:
            try:
                encoder.communicate()
            finally:
                encoder.kill()  # if the wait was interrupted
            self._errors.seek(0)
            errors = self._errors.read().decode(errors="replace").strip()
        return f"ffmpeg ended with status {encoder.returncode}. {errors}".strip() if encoder.returncode else None

    def _start(self, frame: np.ndarray, fps: float) -> subprocess.Popen[bytes]:
        """Start ffmpeg directly, because imageio-ffmpeg's writer does not report its exit status."""
        height, width = frame.shape[:2]
        filters = f"scale=iw*{_zoom(frame)}:ih*{_zoom(frame)}:flags=neighbor"
        if self._gif:  # a palette for each frame, so that nothing has to be held until the end
            filters += f",fps={min(fps, _GIF_MAX_FPS)},split[a][b];[a]palettegen=stats_mode=single[p];"
            filters += "[b][p]paletteuse=new=1:dither=none"
            codec, pixels, options = "gif", "pal8", ["-f", "gif"]
        else:  # H.264 needs even sides
            filters += ",pad=ceil(iw/2)*2:ceil(ih/2)*2"
            codec, pixels, options = "libx264", "yuv420p", ["-crf", "23", "-movflags", "+faststart", "-f", "mp4"]
        rate = str(Fraction(float(fps)).limit_denominator())
        source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", rate, "-i", "-"]
        output = ["-vcodec", codec, "-pix_fmt", pixels, "-vf", filters, *options, str(self._partial)]
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        return subprocess.Popen(
            [imageio_ffmpeg.get_ffmpeg_exe(), "-y", "-v", "error", *source, *output],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._errors,
            process_group=0,  # so that Ctrl-C leaves it to finish the file
        )


class Window:
    """A window that shows frames in real time. Esc or Q closes it."""

    def __init__(self, title: str) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
        requested_driver = os.environ.get("SDL_VIDEODRIVER")
        import pygame

        try:
            pygame.display.init()
            driver = pygame.display.get_driver()
        except pygame.error:
            driver = None
        # With no display, SDL falls back to a driver that shows nothing.
        if driver is None or (driver in ("offscreen", "dummy") and driver != requested_driver):
            raise SettingsError(
                "There is no display to open a window on. Record a video instead, with --video out.mp4."
            )
        self._pygame, self._title = pygame, title
        self._due = 0.0

    def show(self, frame: np.ndarray, fps: float) -> None:
        pygame = self._pygame
        size = frame.shape[1] * _zoom(frame), frame.shape[0] * _zoom(frame)
        if (surface := pygame.display.get_surface()) is None:
            surface = pygame.display.set_mode(size)
            pygame.display.set_caption(self._title)
        for event in pygame.event.get():
            if event.type == pygame.QUIT or (
                event.type == pygame.KEYDOWN and event.key in (pygame.K_ESCAPE, pygame.K_q)
            ):
                raise WindowClosed
        surface.blit(pygame.transform.scale(pygame.surfarray.make_surface(frame.swapaxes(0, 1)), size), (0, 0))
        time.sleep(max(self._due - time.monotonic(), 0))
        # Frames come in bursts, so catch up after a short delay, but not after a long pause.
        self._due = max(self._due, time.monotonic() - 0.2) + 1 / fps
        pygame.display.flip()

    def close(self) -> None:
        self._pygame.display.quit()
