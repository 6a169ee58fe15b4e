"""The table of commands."""

import typer

from ofwjax.commands import ratings, video

app = typer.Typer(
    help="Projection-free online learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in ratings.complete, ratings.recommend, video.background:
    app.command()(command)
