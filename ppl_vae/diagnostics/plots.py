"""A report's pictures. Each panel draws into a figure of its own, or into part of one."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import matplotlib
import numpy as np
import xarray
from arviz_plots import PlotCollection, plot_khat

from ppl_vae.diagnostics.calibration import GRID, ecdf

if TYPE_CHECKING:
    from ppl_vae.diagnostics.report import Report

# Okabe and Ito's colors, which color-blind readers can tell apart.
BLUE, ORANGE, RED, GREY = "#0072B2", "#E69F00", "#D55E00", "#999999"
SIZE = (6.0, 3.4)
STYLE = {
    "text.parse_math": False,  # a site's name may hold dollar signs
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
MOST_CURVES, MOST_POINTS, WORST = 100, 400, 8


def _spread(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).astype(int)


def _bars(ax: Any, top: np.ndarray, bottom: Any = 0, start: int = 0, **style: Any) -> None:
    ax.stairs(
        top, start + np.arange(len(top) + 1), baseline=bottom, fill=True, linewidth=0, **style
    )


def gap_split(report: Report, figure: Any) -> None:
    ax, order = figure.subplots(), np.argsort(-report.gap)
    gap = np.where(np.isfinite(report.gap), report.gap, np.nan)[order]
    if report.amortization_gap is None or report.approximation_gap is None:
        _bars(ax, gap, color=BLUE, label=f"gap, mean {report.gap.mean():.2f}")
    else:
        rest = np.clip(report.approximation_gap[order], 0, np.maximum(gap, 0))
        means = report.amortization_gap.mean(), report.approximation_gap.mean()
        _bars(ax, np.maximum(gap, 0), color=ORANGE, label=f"amortization, mean {means[0]:.2f}")
        _bars(ax, rest, color=BLUE, label=f"approximation, mean {means[1]:.2f}")
    ax.set(xlabel="examples, from the largest gap down", ylabel="nats", xlim=(0, len(gap)))
    ax.set_ylim(0, max(ax.get_ylim()[1], 0.5))  # so that noise around zero looks like zero
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.legend()


def bound_terms(report: Report, figure: Any) -> None:
    ax, kl = figure.subplots(), report.score.kl
    terms = {"reconstruction": -sum(kl.values(), report.elbo)}
    terms |= {f"KL of {name}": values for name, values in kl.items()}
    ax.barh(list(terms), [values.mean() for values in terms.values()], color=BLUE)
    ax.set_xlabel("mean nats; the sum is -ELBO")
    ax.invert_yaxis()


def pareto_k(report: Report, figure: Any) -> None:
    ax, k = figure.subplots(), report.pareto_k
    top = min(3.0, max(1.2, np.max(k[np.isfinite(k)], initial=0) + 0.1))
    shown = xarray.DataArray(
        np.clip(k, -0.5, top), dims="example", coords={"example": range(len(k))}
    )
    canvas = xarray.DataTree(xarray.Dataset({"figure": ax.figure, "plot": ax}))
    plot_khat(
        SimpleNamespace(pareto_k=shown, good_k=report.good_k),
        plot_collection=PlotCollection(
            shown.to_dataset(name="pareto_k"), canvas, backend="matplotlib"
        ),
        visuals={"khat": {"color": BLUE, "size": 12}, "xlabel": False, "ylabel": False},
    )
    share = np.mean(k > report.good_k)
    ax.axhline(report.good_k, color=RED, ls="--", label=f"{share:.0%} above {report.good_k:.2f}")
    ax.set(xlabel="example", ylabel=f"k, clipped to [-0.5, {top:.1f}]", ylim=(-0.6, top + 0.3))
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.legend(loc="upper right")


def _units(arrays: dict[str, np.ndarray], leading: int) -> np.ndarray:
    return np.concatenate([x.reshape(*x.shape[:leading], -1) for x in arrays.values()], axis=-1)


def _shown_examples(report: Report) -> list[int]:
    """Of the reference's examples: one with a missed mode, the worst, and a typical one."""
    found = report.reference
    assert found
    ordered = [i for i in np.argsort(-report.gap[found.examples]) if found.converged[i]]
    missed = np.flatnonzero(found.missed_mode)[: 1 if ordered else 3].tolist()
    typical = [ordered[i] for i in (0, len(ordered) // 2, -1)] if ordered else []
    return list(dict.fromkeys([*missed, *typical]))[:3]


def encoder_over_reference(report: Report, figure: Any) -> None:
    found, rng = report.reference, np.random.default_rng(0)
    assert found
    names = [f"{n}[{i}]" for n, z in found.latents.items() for i in range(z[0, 0, 0].size)]
    whole = np.concatenate(
        [[n in report.discrete] * z[0, 0, 0].size for n, z in found.latents.items()]
    )
    shown = _shown_examples(report)
    for ax, index in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        row, sound = found.examples[index], found.status[:, index] == "ok"
        truth = _units({n: np.concatenate(z[sound, :, index]) for n, z in found.latents.items()}, 1)
        ours = _units({n: report.latents[n][:, row] for n in found.latents}, 1)
        spread, ratio = (
            truth.std(axis=0) + 1e-9,
            (ours.std(axis=0) + 1e-9) / (truth.std(axis=0) + 1e-9),
        )
        misfit = ((ours.mean(axis=0) - truth.mean(axis=0)) / spread) ** 2 + 2 * np.log(ratio) ** 2
        pair = np.argsort(-misfit)[:2]
        for draws, color, label in ((truth, GREY, "reference"), (ours, BLUE, "encoder")):
            points = draws[_spread(len(draws), MOST_POINTS)][:, pair]
            points = points + whole[pair] * rng.uniform(-0.25, 0.25, points.shape)
            if len(pair) == 1:
                ax.hist(points[:, 0], 30, density=True, color=color, alpha=0.6, label=label)
            else:
                ax.scatter(*points.T, s=6, color=color, alpha=0.6, linewidths=0, label=label)
        remark = "missed mode" if found.missed_mode[index] else f"gap {report.gap[row]:.1f}"
        ax.set(xlabel=names[pair[0]], ylabel=names[pair[1]] if len(pair) > 1 else "density")
        ax.set_title(f"example {row}, {remark}", fontsize=9)
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside lower center", ncols=2, markerscale=3
    )


def calibration(report: Report, figure: Any) -> None:
    found = report.calibration
    assert found
    left, right = figure.subplots(1, 2)
    worst = np.argsort(-np.abs(found.units - GRID).max(axis=1))[:MOST_CURVES]
    panels = (
        (
            left,
            "log p(y | z)",
            ecdf(found.likelihood)[None],
            [found.likelihood_fails],
            found.likelihood_band,
        ),
        (right, "each unit of z", found.units[worst], found.unit_fails[worst], found.unit_band),
    )
    points = np.array([0, *GRID, 1])
    for ax, title, curves, fails, limits in panels:
        ax.fill_between(
            points, *np.pad(limits - GRID, ((0, 0), (1, 1))), color=GREY, alpha=0.3, lw=0
        )
        for curve, failed in zip(curves, fails, strict=True):
            ax.plot(points, np.pad(curve - GRID, 1), color=RED if failed else BLUE, lw=1, alpha=0.8)
        ax.set_xlabel("rank of the true value")
        ax.set_title(title, fontsize=9)
    left.set_ylabel("empirical CDF less uniform")


def unit_kl(report: Report, figure: Any) -> None:
    assert report.collapse
    ax, start = figure.subplots(), 0
    for index, (name, level) in enumerate(report.collapse.levels.items()):
        kl = np.sort(level.unit_kl, axis=None)[::-1]
        label = f"{name}: {level.kl:.2f} nats, {level.collapsed.sum()} of {kl.size} collapsed"
        label += " (units by matched Normals)" if level.by_moments else ""
        _bars(
            ax,
            np.maximum(kl, 0),
            start=start,
            color=(BLUE, ORANGE, GREY, RED)[index % 4],
            label=label,
        )
        start += kl.size
    ax.set(
        xlabel="units, from the largest KL down", ylabel="KL to the prior, nats", xlim=(0, start)
    )
    ax.set_ylim(0, max(ax.get_ylim()[1] * 1.15, 0.1))
    ax.xaxis.get_major_locator().set_params(integer=True)
    # Handles are passed, as matplotlib would else hide a name that starts with an underscore.
    ax.legend(ax.patches[:8], [f" {patch.get_label()}" for patch in ax.patches[:8]])


def _is_image(y: np.ndarray) -> bool:
    return (y.ndim == 3 or (y.ndim == 4 and y.shape[-1] in (1, 3))) and min(y.shape[1:3]) > 2


def worst_examples(report: Report, figure: Any) -> None:
    rows = np.argsort(-report.gap)[:WORST]
    name = next((name for name, y in report.observed.items() if _is_image(y)), None)
    if name is None:
        ax = figure.subplots()
        errors = np.nan_to_num(report.gap_error[rows], posinf=0)
        gaps = np.where(np.isfinite(report.gap), report.gap, np.nan)[rows]
        ax.barh([f"example {row}" for row in rows], gaps, xerr=errors, color=BLUE)
        ax.set_xlabel("gap in nats, with its Monte Carlo error")
        ax.invert_yaxis()
        return
    strips = {"data": report.observed[name]}
    strips |= {
        f"draw {i + 1}": y for i, y in enumerate((report.predictive or {}).get(name, [])[:2])
    }
    low, high = float(np.nanmin(strips["data"])), float(np.nanmax(strips["data"]))
    axes = figure.subplots(len(strips), len(rows), squeeze=False)
    for line, (label, images) in zip(axes, strips.items(), strict=True):
        line[0].set_ylabel(label)
        for ax, row in zip(line, rows, strict=True):
            image = np.clip((images[row] - low) / (high - low or 1), 0, 1)
            ax.imshow(image, cmap="gray_r", vmin=0, vmax=1)
            ax.set(xticks=[], yticks=[])
            ax.spines[:].set(visible=True, color=GREY, linewidth=0.5)
    for ax, row in zip(axes[0], rows, strict=True):
        ax.set_title(f"no. {row}\n{report.gap[row]:.1f} nats", fontsize=8)


class Panel(NamedTuple):
    title: str
    caption: str
    draw: Callable[[Report, Any], None]


def panels(report: Report) -> list[Panel]:
    """The panels for which the report has something to show."""
    measured = report.method not in ("declared", "bound")
    candidates: tuple[tuple[Any, ...], ...] = (
        (
            report.method != "bound",
            "The gap",
            "How far the encoder is from each example's posterior.",
            gap_split,
        ),
        (report.method == "bound", "The bound", "Where each example's nats go.", bound_terms),
        (
            measured and "undefined" not in report.tail,
            "Pareto k",
            "Above the line, plain importance sampling cannot be trusted.",
            pareto_k,
        ),
        (
            report.reference and _shown_examples(report),
            "The encoder over the reference posterior",
            "The two units in which they differ most; classes are jittered.",
            encoder_over_reference,
        ),
        (
            report.calibration,
            "Calibration",
            "An exact encoder keeps all curves in the bands 99 times in 100.",
            calibration,
        ),
        (report.collapse, "KL per unit", "A unit near zero says nothing about the data.", unit_kl),
        (
            measured,
            "The worst examples",
            "The largest gaps; for images, with draws through the encoder.",
            worst_examples,
        ),
    )
    return [Panel(*panel) for wanted, *panel in candidates if wanted]


def overview(report: Report) -> Any:
    from matplotlib import pyplot

    shown = panels(report)
    lines = (len(shown) + 1) // 2
    with matplotlib.rc_context(STYLE):
        figure = pyplot.figure(figsize=(2 * SIZE[0], lines * SIZE[1]), layout="constrained")
        parts = figure.subfigures(lines, 2, squeeze=False, wspace=0.04, hspace=0.04).flat
        for panel, part in zip(shown, parts, strict=False):
            panel.draw(report, part)
            part.suptitle(panel.title, fontweight="bold")
    return figure
