_target_: micl.data.voc.VOC
year: 2012
root: null # the directory that contains VOC2012/; null downloads the dataset
train_split: train
eval_split: val # the boxes of `test` are not public; null: no evaluation
classes: null # such as [cat,dog]; null: all
