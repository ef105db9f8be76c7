"""Small bar charts side by side, as SVG."""

WIDTH, ROW, BAR = 320, 26, 180


def draw(panels):
    """`panels` maps a title to its bars, each a name and a value."""
    width, height = WIDTH * len(panels), 50 + ROW * max(map(len, panels.values()))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#24292f">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
    ]
    for column, (title, bars) in enumerate(panels.items()):
        left, most = column * WIDTH + 12, max(bars.values()) or 1
        parts.append(f'<text x="{left}" y="24" font-weight="bold">{title}</text>')
        for row, (name, value) in enumerate(bars.items()):
            top, length = 40 + row * ROW, round(BAR * value / most)
            colour = "#0969da" if name == "finis" else "#afb8c1"
            parts += [
                f'<text x="{left}" y="{top + 14}">{name}</text>',
                f'<rect x="{left + 66}" y="{top}" width="{length}" height="18" fill="{colour}"/>',
                f'<text x="{left + 72 + length}" y="{top + 14}">{value:.3g}</text>',
            ]
    return "\n".join([*parts, "</svg>", ""])
