_target_: micl.data.inria.Inria
root: null # the directory that contains Train/ and Test/
name: person
train_split: Train # a directory that contains pos/ and neg/; `.` is the root itself
eval_split: Test # null: no evaluation
