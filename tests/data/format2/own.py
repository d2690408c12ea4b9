def lenient(p, q, token):
    ratio = p.gather(1, token[:, None]) / q.gather(1, token[:, None])
    return (2 * ratio[:, 0]).clamp(max=1), (p - q).clamp(min=0)
