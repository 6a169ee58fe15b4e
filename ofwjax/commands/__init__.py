"""The `ofwjax` command."""

import sys


def main() -> None:
    """Run the command line, and turn bad input into a message."""
    try:
        from ofwjax.commands.app import app

        app()
    except ModuleNotFoundError as error:
        sys.exit(f'Error: {error}. The commands need the apps extra: pip install ".[apps]"')
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {error}")
