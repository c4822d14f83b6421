_target_: micl.data.voc.VOC
year: 2007
root: null # the directory that contains VOC2007/; null downloads the dataset
train_split: trainval
eval_split: test # null: no evaluation
classes: null # such as [cat,dog]; null: all
