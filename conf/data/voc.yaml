_target_: micl.data.voc.VOC
year: null # not a PASCAL VOC release
root: null # the directory that contains the images and their XML files, at any depth
train_split: train # a list in ImageSets/Main, or else a directory name
eval_split: val # null: held-out images
holdout: 0.1 # the fraction of images held out if there is no val split
classes: null # such as [cat,dog]; null: all
