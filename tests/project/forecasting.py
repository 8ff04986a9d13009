"""Made-up sales for pytorch-forecasting. As a script, it checks a checkpoint with stock Lightning alone."""

import sys

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import torch
from pytorch_forecasting import GroupNormalizer, TemporalFusionTransformer, TimeSeriesDataSet


class Sales(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        days = np.arange(30)
        shops = [
            pd.DataFrame({"shop": name, "day": days, "sales": level * (2 + np.sin(days / 2))})
            for name, level in [("north", 10.0), ("south", 500.0), ("west", 3000.0)]
        ]
        frame = pd.concat(shops, ignore_index=True)
        self.training = TimeSeriesDataSet(
            frame[frame.day < 27],
            time_idx="day",
            target="sales",
            group_ids=["shop"],
            max_encoder_length=8,
            max_prediction_length=3,
            static_categoricals=["shop"],
            time_varying_unknown_reals=["sales"],
            target_normalizer=GroupNormalizer(groups=["shop"]),
        )
        self.held_out = TimeSeriesDataSet.from_dataset(self.training, frame, predict=True)

    def train_dataloader(self):
        return self.training.to_dataloader(train=True, batch_size=8)

    def val_dataloader(self):
        return self.held_out.to_dataloader(train=False, batch_size=8)


class RecordsForecast(pl.Callback):
    def on_train_end(self, trainer, module):
        inputs, _ = next(iter(Sales().val_dataloader()))
        with torch.no_grad():
            torch.save(module.to_prediction(module.eval()(inputs)), "forecast.pt")


if __name__ == "__main__":
    sys.modules["trainer_app"] = None
    for path in sys.argv[1:]:
        model = TemporalFusionTransformer.load_from_checkpoint(path)
        forecast = model.predict(Sales().val_dataloader(), trainer_kwargs={"logger": False, "accelerator": "cpu"})
        torch.testing.assert_close(forecast, torch.load("forecast.pt"))
        print("sales:", *forecast.mean(1).tolist())
