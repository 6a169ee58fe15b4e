"""The `ofwjax` command."""

import sys

from jax.errors import JaxRuntimeError

_NO_MEMORY = "Error: there is not enough memory for this input. Free some, or split the input."


def main() -> None:
    """Run the command line, and turn bad input into a message."""
    try:
        from ofwjax.commands.app import app

        app()
    except ModuleNotFoundError as error:
        sys.exit(f'Error: {error}. The commands need the apps extra: pip install ".[apps]"')
    except MemoryError:
        sys.exit(_NO_MEMORY)
    except JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        sys.exit(_NO_MEMORY)
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {error}")
