# layerscope::layerscope is the shared library. layerscope::sources is compiled into your target, for any processor.
if(TARGET layerscope::sources)
  return()
endif()
get_filename_component(_layerscope "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

if(EXISTS "${_layerscope}/lib/liblayerscope.so")
  add_library(layerscope::layerscope SHARED IMPORTED)
  set_target_properties(layerscope::layerscope PROPERTIES
    IMPORTED_LOCATION "${_layerscope}/lib/liblayerscope.so"
    IMPORTED_SONAME liblayerscope.so
    INTERFACE_INCLUDE_DIRECTORIES "${_layerscope}/include")
endif()

file(GLOB _layerscope_sources "${_layerscope}/src/*/*.c")
add_library(layerscope::sources INTERFACE IMPORTED)
set_target_properties(layerscope::sources PROPERTIES
  INTERFACE_SOURCES "${_layerscope_sources}"
  INTERFACE_INCLUDE_DIRECTORIES "${_layerscope}/include"
  INTERFACE_LINK_LIBRARIES "-pthread;-Wl,-z,nodelete")
unset(_layerscope)
unset(_layerscope_sources)
