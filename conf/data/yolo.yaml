_target_: micl.data.yolo.YOLO
root: null # the dataset directory, or its data.yaml
eval_split: val # val or test; null: held-out images
holdout: 0.1 # the fraction of images held out if there is no val split
classes: null # such as [cat,dog]; null: all
