# tilewright_add_model(<library> <model> [STATIC | SHARED] [NAME <name>] [TARGETS <target>...] [THREADS <count>]
#                      [OPTIONS <option of `tilewright compile`>...] [DEPENDS <file>...] [EXPORT <export set>])
#
# `tilewright docs shipping#cmake` describes it.
cmake_policy(PUSH)
cmake_policy(VERSION 3.16...3.31)

include("${CMAKE_CURRENT_LIST_DIR}/find-command.cmake")
if(NOT TILEWRIGHT_COMMAND)
  set(${CMAKE_FIND_PACKAGE_NAME}_FOUND FALSE)
  set(${CMAKE_FIND_PACKAGE_NAME}_NOT_FOUND_MESSAGE
    "The program tilewright was not found. Put it on the PATH, or set TILEWRIGHT_COMMAND to it.")
  cmake_policy(POP)
  return()
endif()
set(TILEWRIGHT_SCRIPTS "${CMAKE_CURRENT_LIST_DIR}" CACHE INTERNAL "")
enable_language(CXX)

function(tilewright_add_model tw_library tw_model)
  cmake_parse_arguments(PARSE_ARGV 2 tw "STATIC;SHARED" "NAME;THREADS;EXPORT" "TARGETS;OPTIONS;DEPENDS")
  if(DEFINED tw_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "tilewright_add_model(${tw_library}) does not know \"${tw_UNPARSED_ARGUMENTS}\". Its keywords are "
      "STATIC, SHARED, NAME, TARGETS, THREADS, OPTIONS, DEPENDS and EXPORT. Options such as --dim follow OPTIONS.")
  endif()
  set(tw_type "")
  if(tw_STATIC AND tw_SHARED)
    message(FATAL_ERROR "tilewright_add_model(${tw_library}) is given both STATIC and SHARED. Keep one.")
  elseif(tw_STATIC)
    set(tw_type STATIC)
  elseif(tw_SHARED)
    set(tw_type SHARED)
  endif()
  if("${tw_OPTIONS}" MATCHES "(^|;)--name[=;]([^;]+)")
    set(tw_NAME "${CMAKE_MATCH_2}")
  elseif(NOT tw_NAME)
    string(MAKE_C_IDENTIFIER "${tw_library}" tw_NAME)
  endif()
  get_filename_component(tw_model "${tw_model}" ABSOLUTE)
  list(TRANSFORM tw_TARGETS PREPEND --target=)
  set(tw_arguments "${tw_model}" --name "${tw_NAME}" ${tw_TARGETS} ${tw_OPTIONS})
  if(DEFINED tw_THREADS)
    list(APPEND tw_arguments --threads "${tw_THREADS}")
  endif()

  set(tw_home "${CMAKE_CURRENT_BINARY_DIR}/${tw_library}.tilewright")
  set(tw_folder "${tw_home}/generated")
  set(tw_weights "${tw_home}/weights.cpp")
  execute_process(COMMAND "${CMAKE_COMMAND}" -E env PYTHONIOENCODING=utf-8 ${TILEWRIGHT_COMMAND} cmake ${tw_arguments}
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}" ENCODING UTF8
    RESULT_VARIABLE tw_status OUTPUT_VARIABLE tw_rules ERROR_VARIABLE tw_said)
  if(tw_status)
    string(REPLACE "\n" "\n " tw_said " ${tw_said}")  # CMake does not wrap a line that is indented.
    message(FATAL_ERROR "tilewright_add_model(${tw_library}) failed:\n${tw_said}")
  endif()
  file(WRITE "${tw_home}/rules.draft" "${tw_rules}")
  execute_process(COMMAND "${CMAKE_COMMAND}" -E copy_if_different "${tw_home}/rules.draft" "${tw_home}/rules.cmake")
  include("${tw_home}/rules.cmake")

  get_source_file_property(tw_is_built "${tw_model}" GENERATED)
  if(tw_is_built)
    list(APPEND tw_reads "${tw_model}")
  endif()
  # A target file decides flags, which only configuring can change.
  set(tw_descriptions ${tw_reads})
  list(FILTER tw_descriptions INCLUDE REGEX "\\.ya?ml$")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${tw_descriptions})
  # The sources are by-products, since those that come out the same are not touched and need no compiling.
  add_custom_command(OUTPUT "${tw_home}/stamp" BYPRODUCTS ${tw_generated} "${tw_weights}"
    COMMAND ${TILEWRIGHT_COMMAND} compile ${tw_arguments} -o "${tw_folder}"
    COMMAND "${CMAKE_COMMAND}" "-DFROM=${tw_folder}/${tw_NAME}_weights.cpp" "-DTO=${tw_weights}"
      -P "${TILEWRIGHT_SCRIPTS}/copy-weights-unit.cmake"
    COMMAND "${CMAKE_COMMAND}" -E touch "${tw_home}/stamp"
    DEPENDS ${tw_reads} ${tw_DEPENDS} "${tw_home}/rules.cmake"
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}" COMMENT "Compiling the model ${tw_NAME}" VERBATIM)
  add_custom_target(${tw_library}_generate DEPENDS "${tw_home}/stamp")
  add_dependencies(${tw_library} ${tw_library}_generate)
  set_target_properties(${tw_library} PROPERTIES TILEWRIGHT_FOLDER "${tw_folder}")
endfunction()

cmake_policy(POP)
