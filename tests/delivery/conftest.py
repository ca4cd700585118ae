import asyncio

import pytest
import uvloop

from crewwatch import config
from crewwatch.delivery import configured as outputs
from tests.support.receiver import Outputs


@pytest.fixture
def with_outputs(tmp_path):
    """Runs `story(outputs)` against the outputs that some settings turn on."""

    def run(text, story):
        (tmp_path / "outputs.toml").write_text(text)
        settings = config.load(tmp_path / "outputs.toml")

        async def main():
            running = Outputs(settings, outputs.relays(settings))
            try:
                await story(running)
            finally:
                await asyncio.shield(running.delivery.stop(0))

        uvloop.run(main())

    return run
