"""The training loop. A step's batch and noise depend only on the seed, so a resumed run repeats."""

import copy
import json
import math
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from ..io import files, runs
from ..models.base import ImageModel
from ..models.eagle import Eagle, load_drafter, save_drafter
from .objective import Prediction, predict, top3_hits, training_loss
from .schedule import warm_cosine
from .token_set import Prompts

HELD_OUT, UNCONDITIONAL = 0.05, 0.1


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch_size: int  # for each process
    lr: float
    warmup: int
    noise: float
    seed: int


class Trainer:
    def __init__(
        self, model: ImageModel, prompts: Prompts, tokens: Tensor, recipe: Recipe, folder: Path
    ) -> None:
        self.model, self.prompts, self.tokens = model, prompts, tokens
        self.recipe, self.folder = recipe, folder
        self.rank, self.size = runs.rank_and_size()
        if len(tokens) < 2:
            raise ValueError(f"training needs at least 2 readable images, not {len(tokens)}")
        torch.manual_seed(recipe.seed)
        order, held = torch.randperm(len(tokens)), math.ceil(HELD_OUT * len(tokens))
        self.held_out, self.training = order[:held], order[held:]
        self.epoch_steps = math.ceil(len(self.training) / (recipe.batch_size * self.size))
        self.steps = recipe.epochs * self.epoch_steps

        self.network = Eagle(model.shape, model.drafter_vocabulary).to(model.device)
        self.network.embed_tokens.requires_grad_(False).weight.copy_(model.drafter_embedding())
        self.weights = [weight for weight in self.network.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, recipe.lr, (0.9, 0.95))
        self.step, self.history = 0, list[dict[str, float]]()
        if (folder / "resume.pt").exists():
            saved = runs.read_back(folder / "resume.pt")
            self.network.load_state_dict(saved["network"])
            self.optimizer.load_state_dict(copy.deepcopy(saved["optimizer"]))  # not file-backed
            self.step, self.history = saved["step"], saved["history"]

    @property
    def best(self) -> float:
        return max((epoch["top3"] for epoch in self.history), default=-1.0)

    def _predict(self, network: nn.Module, batch: Tensor, drop: float, noise: float) -> Prediction:
        rows = torch.arange(len(batch)) + len(batch) * (torch.rand(len(batch)) < drop)
        prefix = self.model.condition([self.prompts[i] for i in batch.tolist()]).rows(rows)
        tokens = self.tokens[batch].to(self.model.device, torch.int64)
        return predict(network, self.model, prefix, tokens, noise)

    def _train_step(self, network: nn.Module) -> float:
        recipe, (epoch, turn) = self.recipe, divmod(self.step, self.epoch_steps)
        torch.manual_seed(int(runs.digest([recipe.seed, epoch]), 16))
        places = (turn * self.size + self.rank) * recipe.batch_size + torch.arange(
            recipe.batch_size
        )
        batch = self.training[torch.randperm(len(self.training))[places % len(self.training)]]
        torch.manual_seed(int(runs.digest([recipe.seed, self.step, self.rank]), 16))
        loss = training_loss(self._predict(network, batch, UNCONDITIONAL, recipe.noise))
        self.optimizer.zero_grad()
        loss.backward()
        if not nn.utils.clip_grad_norm_(self.weights, 1.0).isfinite():
            advice = "try a lower --lr"
            if (self.folder / "resume.pt").exists():  # which binds the folder to this recipe
                advice += f", after deleting all in {self.folder} but run.json and tokens"
            raise ValueError(f"training diverged at step {self.step}; {advice}")
        share = warm_cosine(self.step, min(recipe.warmup, self.steps // 10), self.steps)
        self.optimizer.param_groups[0]["lr"] = recipe.lr * share
        self.optimizer.step()
        self.step += 1
        return loss.item()

    @torch.no_grad()
    def _top3(self) -> float:
        hits = torch.zeros((), device=self.model.device)
        for batch in self.held_out.split(self.recipe.batch_size)[self.rank :: self.size]:
            hits += top3_hits(self._predict(self.network, batch, 0, 0)).mean(1).sum()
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
        save_drafter(self.network, self.folder, half)

    def _check_drafter(self) -> None:
        """A resumed run writes the drafter only when it improves, so the best must be there."""
        try:
            load_drafter(self.folder, self.model)
        except (ValueError, FileNotFoundError) as error:
            if self.step % self.epoch_steps or self.history[-1]["top3"] < self.best:
                raise ValueError(
                    f"the best epoch's drafter is lost ({error}); to train it again from the "
                    f"same tokens, delete {self.folder / 'resume.pt'}"
                ) from None
            if self.rank == 0:
                warnings.warn(f"restored the drafter from resume.pt: {error}", stacklevel=2)
                self._save_drafter()

    def run(self, save_seconds: float) -> None:
        if self.history:
            self._check_drafter()
        network = DistributedDataParallel(self.network) if self.size > 1 else self.network
        leader, saved = self.rank == 0, time.monotonic()
        with tqdm(total=self.steps, initial=self.step, desc="training", disable=not leader) as bar:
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
                bar.set_postfix(loss=loss, best_top3=max(self.best, 0), refresh=False)
                bar.update()
