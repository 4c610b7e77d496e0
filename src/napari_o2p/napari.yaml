name: napari-o2p
display_name: O2P
categories: [Segmentation, Annotation]
contributions:
  commands:
    - id: napari-o2p.train
      title: Train
      python_name: napari_o2p.widgets.train:TrainWidget
    - id: napari-o2p.segment
      title: Segment
      python_name: napari_o2p.widgets.segment:SegmentWidget
    - id: napari-o2p.proposals
      title: Proposals
      python_name: napari_o2p.widgets.proposals:ProposalsWidget
    - id: napari-o2p.measure
      title: Measure
      python_name: napari_o2p.widgets.measure:MeasureWidget
    - id: napari-o2p.descriptors
      title: Descriptors
      python_name: napari_o2p.widgets.descriptors:DescriptorsWidget
    - id: napari-o2p.open_project
      title: Open an O2P project
      python_name: napari_o2p.widgets.reader:get_project_reader
    - id: napari-o2p.open_image
      title: Open an image with its pixel size
      python_name: napari_o2p.widgets.reader:get_image_reader
    - id: napari-o2p.nuclei
      title: Open Nuclei (objects)
      python_name: napari_o2p.samples:load_nuclei
    - id: napari-o2p.land_cover
      title: Open Land cover (areas)
      python_name: napari_o2p.samples:load_land_cover
    - id: napari-o2p.land_patches
      title: Open Land patches (regions)
      python_name: napari_o2p.samples:load_land_patches
  readers:
    - command: napari-o2p.open_project
      filename_patterns: ["*.o2proj"]
      accepts_directories: false
    # Not the formats that napari reads well itself, or it would ask for a reader at each drop.
    - command: napari-o2p.open_image
      filename_patterns: [
        "*.svs", "*.ndpi", "*.qptiff", "*.lsm", "*.czi", "*.nd2", "*.lif",
        "*.mrc", "*.mrcs", "*.rec", "*.st", "*.ali", "*.map", "*.dm3", "*.dm4",
        "*.nii", "*.nii.gz", "*.nrrd", "*.nhdr", "*.h5", "*.hdf5",
      ]
      accepts_directories: false
  widgets:
    - command: napari-o2p.train
      display_name: Train
    - command: napari-o2p.segment
      display_name: Segment
    - command: napari-o2p.proposals
      display_name: Proposals
    - command: napari-o2p.measure
      display_name: Measure
    - command: napari-o2p.descriptors
      display_name: Descriptors
  sample_data:
    - command: napari-o2p.nuclei
      key: nuclei
      display_name: Nuclei (objects)
    - command: napari-o2p.land_cover
      key: land_cover
      display_name: Land cover (areas)
    - command: napari-o2p.land_patches
      key: land_patches
      display_name: Land patches (regions)
  menus:
    napari/layers/segment:
      - command: napari-o2p.train
      - command: napari-o2p.segment
      - command: napari-o2p.proposals
    napari/layers/classify:
      - command: napari-o2p.train
    napari/layers/measure:
      - command: napari-o2p.measure
      - command: napari-o2p.descriptors
