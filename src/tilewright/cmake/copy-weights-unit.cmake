# Copies FROM to TO, and leaves TO untouched if it is the same. A model without weights has no such unit to copy.
if(EXISTS "${FROM}")
  configure_file("${FROM}" "${TO}" COPYONLY)
else()
  configure_file("${CMAKE_CURRENT_LIST_DIR}/no-weights.cpp" "${TO}" COPYONLY)
endif()
