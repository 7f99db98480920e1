from hns.testing.dll import loader

__all__ = ["loader"]
