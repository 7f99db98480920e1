from tests.conftest import lan, make_host, node

__all__ = ["lan", "make_host", "node"]
