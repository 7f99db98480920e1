"""How much input is too much. Each limit is far above real use; docs/reliability.md lists them."""

LARGEST_ADD = 2 << 20  # Kubernetes allows a pod 256 KiB of annotations, which a runtime may pass.
# DEL and CHECK come with ADD's config and its result, and must fit whenever that ADD did.
LARGEST_CALL = 4 * LARGEST_ADD
LARGEST_FILE = 32 << 20
LARGEST_SETTINGS = 64 << 10  # A file of a few lines, such as subnet.env.

DEEPEST = 64
MOST_ITEMS = 100_000
LONGEST_NAME = 250  # It becomes a file's name, and a draft's is five characters longer.
LONGEST_PATH = 1024


def too_large(source: str, limit: int) -> str:
    size = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
    return f"{source} is larger than the limit of {size}"
