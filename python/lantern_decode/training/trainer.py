"""The training loop. A step's batch and noise depend only on the seed, so a resumed run repeats."""

import copy
import json
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..errors import BadValue
from ..io import files, runs
from ..models.base import ImageModel
from ..models.eagle import Eagle, drafter_embedding, drafter_vocabulary, load_drafter, save_drafter
from .objective import Prediction, predict, top3_hits, training_loss
from .schedule import warm_cosine
from .token_set import Prompts

HELD_OUT = 0.05  # of the images
UNCONDITIONAL = 0.1  # of a batch, which loses its prompts
_PASS_VALUES = 2**27  # in the widest tensor of one forward pass: 512 MiB in fp32


@dataclass(frozen=True)
class Recipe:
    """The defaults are the LANTERN paper's, for large models. A small one wants a higher `lr`."""

    epochs: int = 20
    batch_size: int = 16  # for each process
    lr: float = 1e-4
    warmup: int = 2000  # steps, up to a tenth of the run
    noise: float = 0.2  # the width of the uniform noise on the states that the drafter reads

    def __post_init__(self) -> None:
        if not 0 < self.lr <= 1e30:  # the optimizer's step must fit in fp32
            raise BadValue(f"--lr must be above 0 and at most 1e30, not {self.lr}")
        if not (0 <= self.noise < math.inf and self.warmup >= 0):
            raise BadValue("--noise and --warmup must be finite and at least 0")


class Trainer:
    def __init__(
        self,
        model: ImageModel,
        prompts: Prompts,
        tokens: Tensor,
        recipe: Recipe,
        seed: int,
        folder: Path,
    ) -> None:
        if len(tokens) < 2:
            raise BadValue(f"training needs at least 2 readable images, not {len(tokens)}")
        self.model = model
        self.prompts = prompts
        self.tokens = tokens
        self.recipe = recipe
        self.seed = seed
        self.folder = folder
        self.rank, self.size = runs.rank_and_size()
        # A batch of long images runs in several passes, whose gradients are summed.
        widest = model.length * max(model.vocabulary, model.shape.inner)
        self.pass_size = max(1, min(recipe.batch_size, _PASS_VALUES // widest))

        torch.manual_seed(seed)
        order = torch.randperm(len(tokens))
        held = math.ceil(HELD_OUT * len(tokens))
        self.held_out = order[:held]
        self.training = order[held:]
        self.epoch_steps = math.ceil(len(self.training) / (recipe.batch_size * self.size))
        self.steps = recipe.epochs * self.epoch_steps

        self.network = Eagle(model.shape, drafter_vocabulary(model)).to(model.device)
        self.network.embed_tokens.requires_grad_(False).weight.copy_(drafter_embedding(model))
        self.weights = [weight for weight in self.network.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, recipe.lr, (0.9, 0.95))
        self.step = 0
        self.history: list[dict[str, float]] = []
        if (folder / "resume.pt").exists():
            saved = runs.read_back(folder / "resume.pt")
            self.network.load_state_dict(saved["network"])
            self.optimizer.load_state_dict(copy.deepcopy(saved["optimizer"]))  # not file-backed
            self.step = saved["step"]
            self.history = saved["history"]

    @property
    def best(self) -> float:
        return max((epoch["top3"] for epoch in self.history), default=-1.0)

    def _predict(
        self, network: nn.Module, batch: Tensor, unconditional: Tensor, noise: float
    ) -> Prediction:
        rows = torch.arange(len(batch)) + len(batch) * unconditional
        prefix = self.model.condition([self.prompts[i] for i in batch.tolist()]).rows(rows)
        tokens = self.tokens[batch].to(self.model.device, torch.int64)
        return predict(network, self.model, prefix, tokens, noise)

    def _next_batch(self) -> Tensor:
        epoch, turn = divmod(self.step, self.epoch_steps)
        torch.manual_seed(int(runs.digest([self.seed, epoch]), 16))
        first = (turn * self.size + self.rank) * self.recipe.batch_size
        places = first + torch.arange(self.recipe.batch_size)
        return self.training[torch.randperm(len(self.training))[places % len(self.training)]]

    def _backward(self, network: nn.Module, batch: Tensor) -> float:
        """Leaves the gradient of the batch's mean loss in the weights, and returns that loss."""
        torch.manual_seed(int(runs.digest([self.seed, self.step, self.rank]), 16))
        unconditional = torch.rand(len(batch)) < UNCONDITIONAL
        self.optimizer.zero_grad()
        total = 0.0
        for part in torch.arange(len(batch)).split(self.pass_size):
            prediction = self._predict(network, batch[part], unconditional[part], self.recipe.noise)
            loss = training_loss(prediction) * (len(part) / len(batch))
            del prediction  # its logits would stay beside the next pass's
            loss.backward()
            total += loss.item()
        return total

    def _train_step(self, network: nn.Module) -> float:
        recipe = self.recipe
        loss = self._backward(network, self._next_batch())
        if not nn.utils.clip_grad_norm_(self.weights, 1.0).isfinite():
            advice = "try a lower --lr"
            if (self.folder / "resume.pt").exists():  # which binds the folder to this recipe
                advice += f", after deleting all in {self.folder} but run.json and tokens"
            raise BadValue(f"training diverged at step {self.step}; {advice}")
        share = warm_cosine(self.step, min(recipe.warmup, self.steps // 10), self.steps)
        self.optimizer.param_groups[0]["lr"] = recipe.lr * share
        self.optimizer.step()
        self.step += 1
        return loss

    @torch.no_grad()
    def _top3(self) -> float:
        hits = torch.zeros((), device=self.model.device)
        for batch in self.held_out.split(self.pass_size)[self.rank :: self.size]:
            prediction = self._predict(self.network, batch, torch.zeros_like(batch), 0)
            hits += top3_hits(prediction).mean(1).sum()
        if self.size > 1:
            dist.all_reduce(hits)
        return hits.item() / len(self.held_out)

    def _save(self) -> None:
        state = {"network": self.network.state_dict(), "optimizer": self.optimizer.state_dict()}
        lines = "".join(json.dumps(epoch) + "\n" for epoch in self.history)
        files.write_text(self.folder / "history.jsonl", lines)
        with files.replacing(self.folder / "resume.pt") as partial, partial.open("wb") as file:
            torch.save(state | {"step": self.step, "history": self.history}, file)

    def _save_drafter(self) -> None:
        half = torch.bfloat16 if self.model.dtype == torch.bfloat16 else torch.float16
        save_drafter(self.network, self.folder, half, self.model)

    def _check_drafter(self) -> None:
        """A resumed run writes the drafter only when it improves, so the best must be there."""
        try:
            load_drafter(self.folder, self.model)
        except (ValueError, FileNotFoundError) as error:
            if self.step % self.epoch_steps or self.history[-1]["top3"] < self.best:
                raise BadValue(
                    f"the best epoch's drafter is lost ({error}); to train it again from the "
                    f"same tokens, delete {self.folder / 'resume.pt'}"
                ) from None
            if self.rank == 0:
                warnings.warn(f"restored the drafter from resume.pt: {error}", stacklevel=2)
                self._save_drafter()

    def run(self, save_seconds: float, progress: Callable[[int, int, str], object]) -> None:
        """`progress` is called with the steps done, their total, and the latest figures."""
        if self.history:
            self._check_drafter()
        network = DistributedDataParallel(self.network) if self.size > 1 else self.network
        leader = self.rank == 0
        saved = time.monotonic()
        progress(self.step, self.steps, "")
        while self.step < self.steps:
            loss = self._train_step(network)
            epoch, turn = divmod(self.step, self.epoch_steps)
            if turn == 0:
                top3 = self._top3()
                if leader and top3 > self.best:
                    self._save_drafter()
                self.history.append({"epoch": epoch, "loss": loss, "top3": top3})
            if leader and (turn == 0 or time.monotonic() - saved > save_seconds):
                self._save()
                saved = time.monotonic()
            progress(self.step, self.steps, f"loss {loss:.3g}, best top-3 {max(self.best, 0):.3f}")
