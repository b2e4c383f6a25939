import pytest
from msgspec.structs import replace

from loopstop.analysis.transcripts import Transcript
from tests.replaying import read_transcripts


@pytest.fixture
def read(tmp_path):
    """All that is found in a session or in bytes, with each transcript's turns in a list."""

    def read(content):
        if isinstance(content, str | bytes):
            (path := tmp_path / "saved").write_bytes(content.encode() if isinstance(content, str) else content)
        else:
            path = content.save(tmp_path)
        return [_whole(found) if isinstance(found, Transcript) else found for found in read_transcripts(path)]

    return read


@pytest.fixture
def turns(read):
    def turns(content):
        [transcript] = read(content)
        return transcript.recording.turns

    return turns


def _whole(transcript):
    return replace(transcript, recording=replace(transcript.recording, turns=list(transcript.recording.turns)))
