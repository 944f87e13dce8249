"""A report as one HTML page, with no script and no other file."""

from __future__ import annotations

import base64
import io
from html import escape
from typing import TYPE_CHECKING

import matplotlib
from matplotlib.figure import Figure

from ppl_vae.diagnostics import plots, summary

if TYPE_CHECKING:
    from ppl_vae.diagnostics.report import Report

# Every rule is scoped, so that a notebook's own look is left alone.
STYLE = """
.ppl-vae { max-width: 1180px; margin: auto; padding: 8px 16px 24px; background: #fff;
  color: #1a1a1a; font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
.ppl-vae h1 { font-size: 24px; margin: 16px 0 }
.ppl-vae h2 { font-size: 17px; margin: 0 }
.ppl-vae ul { margin: 0 0 20px; padding: 12px 16px 12px 32px; background: #f1f6fa;
  border-left: 4px solid #0072b2 }
.ppl-vae li:first-child { font-weight: 600 }
.ppl-vae table { border-collapse: collapse; color: inherit; font-size: inherit; table-layout: auto }
.ppl-vae caption { text-align: left; caption-side: top; color: #555; padding-bottom: 4px }
.ppl-vae th, .ppl-vae td { padding: 3px 14px 3px 0; border-top: 1px solid #e4e4e4; text-align: left;
  vertical-align: top; background: #fff; overflow-wrap: normal }
.ppl-vae th { white-space: pre; font-weight: 500 }
.ppl-vae td.value { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.ppl-vae td.remark, .ppl-vae p { color: #555; overflow-wrap: anywhere }
.ppl-vae .panels { display: grid; gap: 24px; margin-top: 28px;
  grid-template-columns: repeat(auto-fit, minmax(min(460px, 100%), 1fr)) }
.ppl-vae .panels p { margin: 0 0 4px }
.ppl-vae img { width: 100%; max-width: 720px; height: auto }
"""


def _panel(report: Report, panel: plots.Panel) -> str:
    picture = io.BytesIO()
    with matplotlib.rc_context(plots.STYLE):
        figure = Figure(figsize=plots.SIZE, layout="constrained")
        panel.draw(report, figure)
        figure.savefig(picture, format="png", dpi=160)
    source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    title, caption = escape(panel.title), escape(panel.caption)
    return f'<section><h2>{title}</h2><p>{caption}</p><img alt="{title}" src="{source}"></section>'


def fragment(report: Report) -> str:
    findings = "".join(f"<li>{escape(text)}</li>" for text in report.findings.values())
    rows = "".join(
        f'<tr><th scope="row">{escape(row.name)}</th><td class="value">{escape(row.value)}</td>'
        f'<td class="remark">{escape(row.remark)}</td></tr>'
        for row in summary.rows(report)
    )
    notes = "".join(f"<p>{escape(note)}</p>" for note in summary.notes(report))
    panels = "".join(_panel(report, panel) for panel in plots.panels(report))
    return (
        f'<div class="ppl-vae"><style>{STYLE}</style><h1>Posterior diagnosis</h1>'
        f"<ul>{findings}</ul><table><caption>{escape(summary.title(report))}</caption>{rows}</table>"
        f'{notes}<div class="panels">{panels}</div></div>'
    )


def document(report: Report) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Posterior diagnosis</title></head><body>{fragment(report)}</body></html>\n"
    )
