_target_: micl.data.coco.COCO
root: null # the directory that contains the images, at any depth
annotations: null # the training file; null: the only one under root, or the one named train
eval_annotations: null # the evaluation file; null: the one named val, or else held-out images
holdout: 0.1 # the fraction of images held out if there is no evaluation file
classes: null # such as [cat,dog]; null: all
