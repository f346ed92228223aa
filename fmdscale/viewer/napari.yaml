name: fmdscale
display_name: fmdscale
contributions:
  commands:
    - id: fmdscale.get_reader
      title: Open an archive or a result of fmdscale
      python_name: fmdscale.viewer.reader:get_reader
    - id: fmdscale.denoise
      title: Denoise a layer
      python_name: fmdscale.viewer.widget:DenoiseWidget
  readers:
    - command: fmdscale.get_reader
      filename_patterns: ["*.zarr"]
      accepts_directories: true
  widgets:
    - command: fmdscale.denoise
      display_name: Denoise
