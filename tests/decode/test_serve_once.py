"""A server lasts for one `with` block."""

import pytest

import lantern_decode as ld
from support.models import llamagen


def test_a_second_block_is_refused_and_takes_no_request():
    with ld.Decoder(llamagen()).serve() as server:
        pass
    with pytest.raises(RuntimeError, match="again"), server:
        pass
    with pytest.raises(RuntimeError, match="only inside"):
        server.submit(0)
