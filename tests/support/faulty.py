"""A model that faults for one class."""

from .models import llamagen


def overflowing():
    """In float16, class 1 overflows in the first layer, and the other classes do not."""
    model = llamagen()
    model.cls_embedding.embedding_table.weight[1] = 65504  # the largest float16
    model.layers[0].down.weight *= 3000
    return model
