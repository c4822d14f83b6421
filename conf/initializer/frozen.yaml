_target_: micl.training.frozen.initializer.FrozenInitializer
backbone: ${backbone}
schedule: {optimizer: adamw, lr: 3e-3, weight_decay: 0.05, batch: 16, epochs: 2, min_steps: 150}
attention_power: 0.5
walk: {steps: 3, temperature: 0.1}
mask_refiner:
  threshold: 0.34
  sharpness: 2
  crf: {steps: 5, bilateral_weight: 4, bilateral_xy: 12, bilateral_rgb: 8, gaussian_weight: 1, gaussian_xy: 1}
crf_scale: 4
seeds: {object_threshold: 0.6, background_threshold: 0.9, min_background_fraction: 0.1}
msc:
  loss: ${loss}
  candidates: 48
  width: 64
  schedule: {optimizer: adamw, lr: 3e-3, weight_decay: 0.05, batch: 16, epochs: 2, min_steps: 100}
size_power: 0.5
msc_power: 0.05
