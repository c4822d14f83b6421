_target_: micl.backbones.vgg.VGG16
name: vgg16.tv_in1k
pretrained: true
width: 64
cached: false
